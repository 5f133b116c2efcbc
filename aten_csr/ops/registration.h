// What it takes to put a function of `ops` behind its schema.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

namespace aten_csr::ops {

// Keeps the copies and casts inside a kernel out of autograd's sight.
using KernelScope = at::AutoDispatchBelowADInplaceOrView;

// Runs `write` and counts it as one in-place change of `out`, as ATen does for its own operators.
template <typename Write>
void write_in_place(const at::Tensor& out, const Write& write) {
  TORCH_CHECK(!out.is_inference() || c10::InferenceMode::is_enabled(),
              "Inplace update to inference tensor outside InferenceMode is not allowed. "
              "You can make a clone to get a normal tensor before doing inplace update.");
  const KernelScope scope;
  write();
  out.unsafeGetTensorImpl()->bump_version();
}

}  // namespace aten_csr::ops

#define ATEN_CSR_KERNEL_FOR(key, name, kernel) \
  TORCH_LIBRARY_IMPL(aten_csr, key, m) {       \
    m.impl(name, kernel);                      \
  }

// CUDA is registered in a CPU-only build too, so that its tensors get the message that says how to rebuild.
#define ATEN_CSR_KERNEL(name, function)              \
  ATEN_CSR_KERNEL_FOR(CPU, name, TORCH_FN(function)) \
  ATEN_CSR_KERNEL_FOR(CUDA, name, TORCH_FN(function))

// PyTorch's fallback for conjugate and negative bits needs a mutating operator to return its output.
#define ATEN_CSR_MUTATING_KERNEL(name, function)                              \
  ATEN_CSR_KERNEL(name, function)                                             \
  ATEN_CSR_KERNEL_FOR(Conjugate, name, torch::CppFunction::makeFallthrough()) \
  ATEN_CSR_KERNEL_FOR(Negative, name, torch::CppFunction::makeFallthrough())
