#pragma once

#include "aten_csr/operands.h"

namespace aten_csr::cpu {

// Returns `x`, or a copy of it whose rows are contiguous. `inner` is 1.
Dense with_contiguous_rows(const Dense& x);

// In elements.
struct Grid {
  int64_t row_step, col_step;
};

// Copies `rows` x `cols` elements of `bytes` bytes into contiguous rows `to_step` apart, on the calling
// thread.
void pack_rows(const void* from, Grid grid, void* to, int64_t to_step, int64_t rows, int64_t cols,
               int64_t bytes);

}  // namespace aten_csr::cpu
