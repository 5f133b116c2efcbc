// Products that visit the rows as a schedule says. torch_csr/_core/row_order.py builds schedules.
//
// A schedule is contiguous int32. On the CPU it lists the rows; on CUDA it is laid out as kernels/scheduled.h
// says. One that does not belong to the matrix gives a wrong result, but no access out of bounds.
#pragma once

#include "aten_csr/backend/mm.h"

namespace aten_csr {

// As `mm` under Sum and without `transposed`, which it calls where the schedule would not help.
ATEN_CSR_DECLARE(void scheduled_mm(const Sparse& a, const at::Tensor& schedule, const Dense& b,
                                   const MmOptions& options, const Dense& out, Output output))

// The same for `sampled_mm`, with alpha 1 and beta 0.
ATEN_CSR_DECLARE(void scheduled_sampled_mm(const Sparse& a, const at::Tensor& schedule, const Dense& x,
                                           const Dense& y, const at::Tensor& out))

}  // namespace aten_csr
