#include "aten_csr/ops/registration.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/core/GradMode.h>

#include <cstring>

#include "aten_csr/ops/product_node.h"

namespace aten_csr::ops {
namespace {

using c10::DispatchKey;

// Skips lists: in these operators they hold only indices.
bool needs_derivative(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  const bool recording = c10::GradMode::is_enabled();
  for (const c10::IValue& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    if (!argument.isTensor()) continue;
    const at::Tensor& tensor = argument.toTensor();
    if (!tensor.defined()) continue;
    if ((recording && tensor.requires_grad()) || tensor._fw_grad(/*level=*/0).defined()) return true;
  }
  return false;
}

void run_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  at::AutoDispatchBelowAutograd guard;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

void differentiate(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  needs_derivative(op, *stack) ? run_in_python(op, stack) : run_below_autograd(op, keys, stack);
}

void record(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
  if (!record_product(op, *stack)) run_in_python(op, stack);
}

void differentiate_product(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                           torch::jit::Stack* stack) {
  needs_derivative(op, *stack) ? record(op, keys, stack) : run_below_autograd(op, keys, stack);
}

void refuse_derivative(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  TORCH_CHECK(!needs_derivative(op, *stack), op.schema().name(),
              ": functions with out=... arguments don't support automatic differentiation, but one of the "
              "arguments requires grad.");
  run_below_autograd(op, keys, stack);
}

template <c10::KernelFunction::BoxedKernelFunction_withDispatchKeys* kKernel>
void register_autograd(torch::Library& m, const char* name) {
  for (const auto key : {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA}) {
    m.impl(name, torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<kKernel>()));
  }
}

}  // namespace

bool needs_no_rule(const at::Tensor& x) {
  return x.defined() && !at::isTensorSubclassLike(x) && !x._fw_grad(/*level=*/0).defined() &&
         !c10::impl::tls_is_dispatch_key_included(DispatchKey::FuncTorchDynamicLayerBackMode);
}

void define_operator(torch::Library& m, const char* schema, Derivative derivative,
                     torch::CppFunction (*kernel)()) {
  const std::string name(schema, std::strchr(schema, '('));
  const auto add_kernel = [&](DispatchKey key, torch::CppFunction function) {
    m.impl(name.c_str(), torch::dispatch(key, std::move(function)));
  };
  m.def(schema);
  add_kernel(DispatchKey::CPU, kernel());
  // Also in a CPU-only build, so that CUDA tensors get the message that says how to rebuild.
  add_kernel(DispatchKey::CUDA, kernel());
  if (derivative == Derivative::PythonRule) register_autograd<&differentiate>(m, name.c_str());
  if (derivative == Derivative::ProductNode) register_autograd<&differentiate_product>(m, name.c_str());
  if (derivative == Derivative::Mutating) {
    add_kernel(DispatchKey::Autograd, torch::CppFunction::makeFromBoxedFunction<&refuse_derivative>());
    // PyTorch's fallback for conjugate and negative bits needs a mutating operator to return its output.
    add_kernel(DispatchKey::Conjugate, torch::CppFunction::makeFallthrough());
    add_kernel(DispatchKey::Negative, torch::CppFunction::makeFallthrough());
  }
}

// Python defines these two. They have no kernel below autograd, so every call is recorded.
TORCH_LIBRARY_FRAGMENT(aten_csr, m) {
  for (const char* name : {"_mm_prepared", "_addmm_prepared"}) register_autograd<&record>(m, name);
}

}  // namespace aten_csr::ops
