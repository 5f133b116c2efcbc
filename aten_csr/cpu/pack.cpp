#include "aten_csr/cpu/pack.h"

#include "aten_csr/cpu/dtypes.h"
#include "aten_csr/cpu/memory.h"
#include "aten_csr/cpu/runs.h"
#include "aten_csr/cpu/simd.h"

namespace aten_csr::cpu {
namespace {

constexpr int64_t kSide = 16;  // Of a square that stays in the cache, whatever the steps.
constexpr int64_t kBytesPerTask = 65536;

// Returns whether it could copy the square with vector instructions.
template <typename T>
bool transpose_square([[maybe_unused]] const T* from, [[maybe_unused]] int64_t from_step,
                      [[maybe_unused]] T* to, [[maybe_unused]] int64_t to_step) {
#if defined(__x86_64__)
  if constexpr (sizeof(T) == sizeof(float)) {
    for (int64_t row = 0; row < kSide; row += 4) {
      for (int64_t col = 0; col < kSide; col += 4) {
        __m128 lines[4];
        for (int i = 0; i < 4; ++i)
          std::memcpy(&lines[i], from + (col + i) * from_step + row, sizeof(__m128));
        _MM_TRANSPOSE4_PS(lines[0], lines[1], lines[2], lines[3]);
        for (int i = 0; i < 4; ++i) std::memcpy(to + (row + i) * to_step + col, &lines[i], sizeof(__m128));
      }
    }
    return true;
  }
#endif
  return false;
}

template <typename T>
void copy_square(const T* from, Grid from_grid, T* to, int64_t to_step, int64_t rows, int64_t cols) {
  const bool whole = rows == kSide && cols == kSide && from_grid.row_step == 1;
  if (whole && transpose_square(from, from_grid.col_step, to, to_step)) return;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) {
      to[row * to_step + col] = from[row * from_grid.row_step + col * from_grid.col_step];
    }
  }
}

}  // namespace

void pack_rows(const void* from, Grid grid, void* to, int64_t to_step, int64_t rows, int64_t cols,
               int64_t bytes) {
  dispatch_size(bytes, [=](auto tag) {
    using T = typename decltype(tag)::type;
    for (int64_t col = 0; col < cols; col += kSide) {
      for (int64_t row = 0; row < rows; row += kSide) {
        copy_square(static_cast<const T*>(from) + row * grid.row_step + col * grid.col_step, grid,
                    static_cast<T*>(to) + row * to_step + col, to_step, std::min(kSide, rows - row),
                    std::min(kSide, cols - col));
      }
    }
  });
}

Dense with_contiguous_rows(const Dense& x) {
  if (x.has_contiguous_rows() || x.numel() == 0) return x;
  const int64_t batch = x.batch_stride == 0 ? 1 : x.batch, rows = x.row_stride == 0 ? 1 : x.rows;
  Dense packed =
      Dense::contiguous(allocate({batch, rows, x.cols}, x.data.scalar_type()), x.batch, x.rows, x.cols);
  packed.row_stride = rows == 1 ? 0 : x.cols;
  packed.batch_stride = batch == 1 ? 0 : rows * x.cols;
  const int64_t bytes = x.data.element_size(), step = kSide * ceil_div(kBytesPerTask, kSide * x.cols * bytes);
  const char* from = elements_of<char>(x.data);
  char* to = mutable_elements_of<char>(packed.data);
  for_each_range(batch, rows, step, [&](int64_t matrix, int64_t begin, int64_t end) {
    pack_rows(from + Strides(x).at(matrix, begin, 0) * bytes, {x.row_stride, x.col_stride},
              to + Strides(packed).at(matrix, begin, 0) * bytes, x.cols, end - begin, x.cols, bytes);
  });
  return packed;
}

}  // namespace aten_csr::cpu
