// Records eager calls of `_attention` without entering Python, which on a small graph takes longer than the
// kernels. All other calls, and all that is more than a first derivative, go to attention_fused.py.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "aten_csr/ops/registration.h"

namespace aten_csr::ops {
namespace {

using c10::DispatchKey;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;

// Positions among the arguments that `_attention` and `_attention_backward` share.
enum Position { kSize = 2, kScore, kQ, kK, kV, kWeight, kBias, kFactor, kDropout, kOrder = 14, kShared };
constexpr std::pair<Position, const char*> kConstants[] = {
    {kSize, "size"}, {kScore, "score"}, {kFactor, "factor"}, {kDropout, "dropout_p"}};

c10::OperatorHandle find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

// Runs the forward pass again under the rule, and returns the gradients that it gives at `wanted`.
variable_list gradients_of_rule(Stack stack, const std::vector<int>& wanted, const at::Tensor& grad) {
  static const c10::OperatorHandle attention = find_operator("aten_csr::_attention");
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  variable_list inputs;
  // Aliases tell apart the uses of a tensor that is passed twice.
  for (const int i : wanted) stack[i] = inputs.emplace_back(stack[i].toTensor().alias());
  stack.resize(attention.schema().arguments().size());
  run_in_python(attention, &stack);
  return torch::autograd::grad({stack[0].toTensor()}, inputs, {grad}, std::nullopt, create_graph);
}

struct FusedAttention : torch::autograd::Function<FusedAttention> {
  // The operands are among `arguments` too.
  template <typename Compute>
  static at::Tensor forward(AutogradContext* context, const at::Tensor&, const at::Tensor&, const at::Tensor&,
                            const std::optional<at::Tensor>&, const std::optional<at::Tensor>&,
                            const c10::IValue* arguments, const Compute& compute) {
    variable_list tensors(kShared);
    for (int i = 0; i < kShared; ++i) {
      if (arguments[i].isTensor()) tensors[i] = arguments[i].toTensor();
    }
    context->set_materialize_grads(false);
    context->save_for_backward(std::move(tensors));
    for (const auto& [i, name] : kConstants) context->saved_data[name] = arguments[i];
    return compute();
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const c10::OperatorHandle attention_backward = find_operator("aten_csr::_attention_backward");
    variable_list result(7);
    if (!grads[0].defined()) return result;
    Stack stack;
    for (const at::Tensor& x : context->get_saved_variables())
      stack.push_back(x.defined() ? x : c10::IValue());
    for (const auto& [i, name] : kConstants) stack[i] = context->saved_data[name];
    std::vector<int> wanted;
    for (int i = kQ, input = 0; i <= kBias; ++i) {
      if (stack[i].isTensor() && context->needs_input_grad(input++)) wanted.push_back(i);
    }
    if (wanted.empty()) return result;

    if (at::GradMode::is_enabled() || !needs_no_rule(grads[0])) {
      const variable_list found = gradients_of_rule(std::move(stack), wanted, grads[0]);
      for (size_t i = 0; i < wanted.size(); ++i) result[wanted[i] - kQ] = found[i];
      return result;
    }
    torch::jit::push(stack, grads[0], wanted.back() == kBias);
    attention_backward.callBoxed(stack);
    for (const int i : wanted) result[i - kQ] = stack[i - kQ].toTensor();
    return result;
  }
};

void record_attention(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, op.schema().arguments().size());
  bool is_tracked = false;
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensor() || !argument.toTensor().defined()) continue;
    if (!needs_no_rule(argument.toTensor())) return run_in_python(op, stack);
    is_tracked |= argument.toTensor().requires_grad();
  }
  const auto compute = [&] {
    const at::AutoDispatchBelowAutograd guard;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    return torch::jit::pop(*stack).toTensor();
  };
  if (!is_tracked || !at::GradMode::is_enabled()) return stack->push_back(compute());
  if (arguments[kOrder].isNone()) return run_in_python(op, stack);  // It builds the transpose.
  // Copies, since `compute` takes the arguments off the stack.
  const at::Tensor q = arguments[kQ].toTensor(), k = arguments[kK].toTensor(), v = arguments[kV].toTensor();
  stack->push_back(FusedAttention::apply(q, k, v, arguments[kWeight].toOptional<at::Tensor>(),
                                         arguments[kBias].toOptional<at::Tensor>(), arguments.data(),
                                         compute));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(aten_csr, m) {
  for (const auto key : {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA})
    m.impl("_attention",
           torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<&record_attention>()));
}

}  // namespace aten_csr::ops
