// Writing a dense output in tiles that stay in the cache between their background and their entries.
#pragma once

#include "aten_csr/cpu/canonical.h"

namespace aten_csr::cpu {

// `count` evenly spaced elements of an input and of the output, as offsets and steps in elements.
struct Line {
  int64_t x, x_step, out, out_step, count;
};

// Covers `out` with calls of `background`, and covers the entries of `a` with calls of `entries`, each after
// the background at its place. `rows` is made from `a`, and `x` has the shape of `out`.
void write_tiles(const Sparse& a, const CanonicalRows& rows, const Dense& x, const Dense& out,
                 c10::function_ref<void(const Line&)> background,
                 c10::function_ref<void(const Piece&)> entries);

// The cost of touching an entry's place in a dense matrix, for `for_each_piece`.
inline int64_t scatter_cost(const Sparse& a) {
  return 3 + a.inner;
}

// The address arithmetic of a `Dense`, small enough to copy into a loop.
struct Strides {
  int64_t batch, row, col, inner;

  explicit Strides(const Dense& x)
      : batch(x.batch_stride), row(x.row_stride), col(x.col_stride), inner(x.inner_stride) {}

  int64_t at(int64_t m, int64_t r, int64_t c) const { return m * batch + r * row + c * col; }
};

// Returns `x`, or a copy of it whose rows are contiguous. `inner` is 1.
Dense with_contiguous_rows(const Dense& x);

}  // namespace aten_csr::cpu
