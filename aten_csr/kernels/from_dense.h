// Dense to CSR in two steps, between which the caller learns the count and allocates.
#pragma once

#include "aten_csr/kernels/types.h"

namespace aten_csr::kernels {

// Contiguous [batch, rows, cols] elements. No size is 0.
struct DenseScan {
  Dtype dtype = Dtype::Float;
  const void* x = nullptr;
  int64_t batch = 1, rows = 0, cols = 0;
};

// At most a quarter of the input and a byte for each element, plus two bytes for each row.
size_t scan_workspace_bytes(const DenseScan& scan);

// Reads the input, and sets totals[m] to the number of non-zeros in the matrices up to m. Those of sparse
// stretches wait in `workspace`.
void count_nonzeros(const DenseScan& scan, void* workspace, int64_t* totals, const Queue& queue);

// Every matrix has `nnz` non-zeros. `values` may be null.
void fetch_nonzeros(const DenseScan& scan, void* workspace, int64_t nnz, IndexArray crow, IndexArray col,
                    void* values, const Queue& queue);

// Sets marks[i] if any of the i-th run of `inner` elements is non-zero, else clears it.
void mark_nonzero_runs(Dtype dtype, const void* x, int64_t runs, int64_t inner, uint8_t* marks,
                       const Queue& queue);

}  // namespace aten_csr::kernels
