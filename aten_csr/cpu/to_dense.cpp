#include <cstring>

#include "aten_csr/backend.h"
#include "aten_csr/cpu/dtypes.h"
#include "aten_csr/cpu/memory.h"
#include "aten_csr/cpu/tiles.h"

namespace aten_csr::cpu {
namespace {

template <typename T>
void write_zeros(T* out, const Line line) {
  if (line.out_step == 1) {
    std::memset(out + line.out, 0, line.count * sizeof(T));
  } else {
    for (int64_t i = 0; i < line.count; ++i) out[line.out + i * line.out_step] = T{};
  }
}

template <typename T>
void write_entries(const CanonicalRows& rows, const Piece& piece, const Dense& out, T* data) {
  const Strides strides(out);
  T* matrix = data + piece.matrix * strides.batch;
  if (out.inner == 1) {
    rows.for_each_entry<T>(
        piece, [=](int64_t row, int64_t col, const T* value) { matrix[strides.at(0, row, col)] = *value; });
  } else {
    rows.for_each_entry<T>(piece, [=, inner = out.inner](int64_t row, int64_t col, const T* values) {
      T* cell = matrix + strides.at(0, row, col);
      for (int64_t i = 0; i < inner; ++i) cell[i * strides.inner] = values[i];
    });
  }
}

}  // namespace

void to_dense(const Sparse& a, const at::Tensor& rows, const Dense& out, Output output) {
  const CanonicalRows canonical(a, rows);
  if (out.numel() == 0) return;
  prefer_huge_pages(out);
  const bool zeroed = output == Output::Fresh && zero_lazily(out);
  dispatch_size(out.data.element_size(), [&](auto tag) {
    using T = typename decltype(tag)::type;
    T* data = mutable_elements_of<T>(out.data);
    write_tiles(
        a, canonical, out, out,
        [&](const Line& line) {
          if (!zeroed) write_zeros(data, line);
        },
        [&](const Piece& piece) { write_entries(canonical, piece, out, data); });
  });
}

}  // namespace aten_csr::cpu
