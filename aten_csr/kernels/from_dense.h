// Dense to CSR in two steps, between which the caller learns the count and allocates.
#pragma once

#include "aten_csr/kernels/types.h"

namespace aten_csr::kernels {

// Contiguous [batch, rows, cols] elements. No size is 0.
struct DenseScan {
  Dtype dtype = Dtype::Float;
  const void* x = nullptr;
  int64_t batch = 1, rows = 0, cols = 0;

  static constexpr int kTileElements = kThreads * kWarp;

  ATEN_CSR_HOST_DEVICE int64_t words() const { return ceil_div(rows * cols, kWarp); }
  ATEN_CSR_HOST_DEVICE int64_t tiles() const { return ceil_div(rows * cols, kTileElements); }
};

// Writes a bit for each element to `mask` [batch, words], and the running count of non-zeros after each tile
// to `ends` [batch, tiles].
void count_nonzeros(const DenseScan& scan, uint32_t* mask, int64_t* ends, const Queue& queue);

// Every matrix has `nnz` non-zeros. `values` may be null.
void fetch_nonzeros(const DenseScan& scan, const uint32_t* mask, const int64_t* ends, int64_t nnz,
                    IndexArray crow, IndexArray col, void* values, const Queue& queue);

// Sets marks[i] if any of the i-th run of `inner` elements is non-zero, else clears it.
void mark_nonzero_runs(Dtype dtype, const void* x, int64_t runs, int64_t inner, uint8_t* marks,
                       const Queue& queue);

}  // namespace aten_csr::kernels
