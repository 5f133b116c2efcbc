// Between PyTorch's CSR and CSC tensors and the operands of `ops`.
#pragma once

#include <ATen/core/Tensor.h>

#include "aten_csr/ops/compressed.h"

namespace aten_csr::overrides {

inline bool is_strided(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided;
}

// CSR or CSC. Their dispatch keys carry the block layouts too.
inline bool is_compressed(const at::Tensor& tensor) {
  const c10::Layout layout = tensor.layout();
  return layout == at::kSparseCsr || layout == at::kSparseCsc;
}

// Whether a tensor has memory of its own, and no subclass or transform that must see what is done to it.
// Handlers on the Autograd and Autocast keys have to ask, since they run before those.
bool is_plain(const at::Tensor& tensor);

bool is_in_backward_pass();

// The arrays of a CSR or CSC tensor, not copied. They may require a gradient, so use them below autograd.
ops::Compressed arrays_of(const char* op, const at::Tensor& sparse);

// A CSR or CSC tensor that shares `a`'s arrays, which must all have the full batch sizes.
at::Tensor sparse_tensor(const ops::Compressed& a);

// A copy of the CSC matrix `a` that autograd can keep as a leaf's gradient and add to.
at::Tensor stored_gradient(const ops::Compressed& a);

// A tensor with `values` on `a`'s pattern. It shares the indices, so it suits gradients and temporaries only:
// `zero_()` on one sparse tensor overwrites its indices.
at::Tensor with_shared_pattern(const ops::Compressed& a, const at::Tensor& values);

// The same with its own copy of the indices, broadcast to the batch sizes of `values`.
at::Tensor with_copied_pattern(const ops::Compressed& a, const at::Tensor& values);

}  // namespace aten_csr::overrides
