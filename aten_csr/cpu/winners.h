// The backward of amax and amin as plain loops, which on the CPU beat the transposed product that CUDA uses.
#pragma once

#include "aten_csr/operands.h"

namespace aten_csr::cpu {

// For one float or double matrix. `winners` and `grad` are contiguous [rows, N] and `b` is contiguous [cols,
// N]. Adds to `values_grad` [nnz] and `b_grad` [cols, N], where they are defined.
void add_winner_gradients(const Sparse& a, const at::Tensor& b, const at::Tensor& grad,
                          const at::Tensor& winners, const at::Tensor& values_grad, const at::Tensor& b_grad);

}  // namespace aten_csr::cpu
