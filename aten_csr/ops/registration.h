// Defines operators, and registers their kernels with the dispatcher.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

namespace aten_csr::ops {

// Stops autograd from recording the ATen operators that a kernel calls.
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

// What an operator does when an argument needs a derivative. Other calls skip autograd without entering
// Python.
enum class Derivative {
  NoDerivative,  // Registers no Autograd kernel: the operator takes only indices, or has a kernel of its own.
  PythonRule,    // Calls the `Rule` that torch_csr registers for the Autograd key.
  ProductNode,   // Tries product_node.h first, then the `Rule`.
  Mutating,      // Raises, as out= operators do.
};

// Whether a node in C++ may take `x`. Modes, subclasses, transforms and tangents need the Python `Rule`.
bool needs_no_rule(const at::Tensor& x);

// The `Rule` is registered for the alias key Autograd. Our kernels override it for AutogradCPU and
// AutogradCUDA, so it is reached through AutogradOther.
inline void run_in_python(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::AutogradOther), stack);
}

void define_operator(torch::Library& m, const char* schema, Derivative derivative,
                     torch::CppFunction (*kernel)());

}  // namespace aten_csr::ops

// Defines an operator, with `function` as its kernel on every device. Schemas whose name has no leading
// underscore are a promise to users. compressed.h describes the arguments of a sparse operand.
#define ATEN_CSR_OPERATOR(derivative, function, schema)                                      \
  TORCH_LIBRARY_FRAGMENT(aten_csr, m) {                                                      \
    ::aten_csr::ops::define_operator(m, schema, ::aten_csr::ops::Derivative::derivative,     \
                                     [] { return torch::CppFunction(TORCH_FN(function)); }); \
  }
