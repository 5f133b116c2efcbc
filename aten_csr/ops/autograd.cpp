// Keeps calls that need no derivative, and the everyday products, out of Python, where torch_csr registers
// the derivatives.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include "aten_csr/ops/product_node.h"

namespace aten_csr {
namespace {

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

// The Python kernel is registered for all Autograd keys, so it is found under one that this file leaves
// alone.
void run_in_python(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::AutogradOther), stack);
}

void differentiate(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  needs_derivative(op, *stack) ? run_in_python(op, stack) : run_below_autograd(op, keys, stack);
}

void record(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (!ops::record_product(op, *stack)) run_in_python(op, stack);
}

void differentiate_product(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                           torch::jit::Stack* stack) {
  needs_derivative(op, *stack) ? record(op, stack) : run_below_autograd(op, keys, stack);
}

void refuse_derivative(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  TORCH_CHECK(!needs_derivative(op, *stack), op.schema().name(),
              ": functions with out=... arguments don't support automatic differentiation, but one of the "
              "arguments requires grad.");
  run_below_autograd(op, keys, stack);
}

void register_differentiable(torch::Library& m) {
  for (const char* name : {"to_dense", "from_dense", "add", "sampled_mm", "_mm_reduce", "_gather"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&differentiate>());
  }
  for (const char* name : {"mm", "addmm"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&differentiate_product>());
  }
  // torch_csr/_products.py defines these, and they have no kernel below autograd.
  for (const char* name : {"_mm_prepared", "_addmm_prepared"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&record>());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten_csr, AutogradCPU, m) {
  register_differentiable(m);
}

TORCH_LIBRARY_IMPL(aten_csr, AutogradCUDA, m) {
  register_differentiable(m);
}

TORCH_LIBRARY_IMPL(aten_csr, Autograd, m) {
  for (const char* name : {"_to_dense_out", "_add_out", "_add_", "_addmm_out"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&refuse_derivative>());
  }
}

}  // namespace aten_csr
