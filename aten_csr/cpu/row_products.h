// The inner loops of `mm`: a few sparse rows times a few columns of the dense operand, on one thread.
#pragma once

#include "aten_csr/backend.h"
#include "aten_csr/cpu/indices.h"
#include "aten_csr/cpu/parallel.h"

namespace aten_csr::cpu {

// `a.crow` has been checked; the loops check the columns.
struct RowProducts {
  const Sparse& a;
  Piece piece;
  const void* b;  // Rows of `width` contiguous elements.
  int64_t b_stride, width;
  bool prefetch;  // Whether `b` is too large for the cache.
  void* results;  // One row of `width` accumulators for each row of the piece.
  int64_t results_stride;
};

// The order of a row's additions depends only on its entries and on the shapes and strides of the operands.
void sum_rows(const RowProducts& job);

// The case of `sum_rows` in which `b` is one contiguous vector.
void sum_rows_with_vector(const RowProducts& job);

// Amax or Amin. `winners` is null, or laid out as the results.
void find_row_extremes(const RowProducts& job, Reduce reduce, int64_t* winners);

}  // namespace aten_csr::cpu
