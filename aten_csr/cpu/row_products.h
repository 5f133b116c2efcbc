// The inner loops of `mm`: a few sparse rows times a few columns of the dense operand, on one thread.
#pragma once

#include "aten_csr/backend.h"
#include "aten_csr/cpu/indices.h"
#include "aten_csr/cpu/parallel.h"

namespace aten_csr::cpu {

struct RowProducts {
  at::ScalarType dtype;
  Piece piece;
  IndexArray crow, col;
  const void* values;
  int64_t nnz;
  const void* b;  // Rows of `width` contiguous elements.
  int64_t b_stride, width;
  bool prefetch;  // Whether `b` is too large for the cache.
  void* results;  // One row of `width` accumulators for each row of the piece.
  int64_t results_stride;
};

// The order of a row's additions depends only on its entries and on `width`.
void sum_rows(const RowProducts& job);

// Amax or Amin. `winners` is null, or laid out as the results.
void find_row_extremes(const RowProducts& job, Reduce reduce, int64_t no_winner, int64_t* winners);

}  // namespace aten_csr::cpu
