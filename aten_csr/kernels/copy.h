// Kernels that move elements of `bytes` bytes without looking at them. No size is 0.
#pragma once

#include "aten_csr/kernels/types.h"

namespace aten_csr::kernels {

// Copies `x` into `out`. Fastest when `x` is column-major and `out` row-major.
void repack(const Strided& x, int64_t batch, int64_t rows, int64_t cols, int bytes, const Strided& out,
            const Queue& queue);

// Copies `x` into [batch, rows, stride], with zeros past `cols`. A row of `out` is a whole number of packs.
void pad_rows(const Strided& x, int64_t batch, int64_t rows, int64_t cols, int64_t stride, int bytes,
              void* out, const Queue& queue);

// Copies `x` at the stored positions into contiguous [batch, nnz, inner].
void gather(const Csr& pattern, const Strided& x, int bytes, void* out, const Queue& queue);

// out[m, i] = values[m, order[m, i]], for `matrices` matrices. `order` is trusted, and shared if its stride
// is 0.
void permute_values(const Csr& a, int64_t matrices, IndexArray order, int64_t order_stride, int bytes,
                    void* out, const Queue& queue);

}  // namespace aten_csr::kernels
