#include "aten_csr/backend.h"
#include "aten_csr/cpu/dtypes.h"
#include "aten_csr/cpu/tiles.h"

namespace aten_csr::cpu {
namespace {

template <typename T>
void gather_piece(const Sparse& pattern, const Piece piece, const Dense& x, T* out) {
  const IndexArray crow = crow_of(pattern, piece.matrix), col = col_of(pattern, piece.matrix);
  const Strides strides(x);
  const int64_t inner = x.inner;
  const T* from = elements_of<T>(x.data);
  out += piece.matrix * pattern.nnz * inner;
  for (int64_t row = piece.row_begin; row < piece.row_end; ++row) {
    const int64_t stop = piece.clip_end(crow[row + 1]);
    for (int64_t entry = piece.clip_begin(crow[row]); entry < stop; ++entry) {
      const T* cell = from + strides.at(piece.matrix, row, col[entry]);
      if (inner == 1) {
        out[entry] = *cell;
      } else {
        for (int64_t i = 0; i < inner; ++i) out[entry * inner + i] = cell[i * strides.inner];
      }
    }
  }
}

}  // namespace

void gather(const Sparse& pattern, const Dense& x, const at::Tensor& out) {
  check_indices(pattern);
  if (out.numel() == 0) return;
  dispatch_size(out.element_size(), [&](auto tag) {
    auto* data = mutable_elements_of<typename decltype(tag)::type>(out);
    for_each_piece(pattern, scatter_cost(pattern),
                   [&](const Piece& piece) { gather_piece(pattern, piece, x, data); });
  });
}

}  // namespace aten_csr::cpu
