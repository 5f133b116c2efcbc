#include "aten_csr/ops/product_node.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/custom_function.h>

#include "aten_csr/ops/registration.h"

namespace aten_csr::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

c10::OperatorHandle find_product(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("aten_csr::" + name).c_str(), "");
}

// An operator, and its variant that takes a schedule.
struct Variants {
  c10::OperatorHandle plain, scheduled;

  explicit Variants(const std::string& name)
      : plain(find_product(name)), scheduled(find_product("_" + name + "_scheduled")) {}

  // Through the dispatcher, so that a backward pass can itself be differentiated, mapped and traced.
  at::Tensor call(torch::jit::Stack arguments, const at::Tensor& schedule) const {
    if (schedule.defined()) arguments.emplace_back(schedule);
    (schedule.defined() ? scheduled : plain).callBoxed(arguments);
    return std::move(arguments.front()).toTensor();
  }
};

// The leading slots of torch_csr/_core/plans.py. Any may be undefined.
enum Slot { kTransposeCrow, kTransposeCol, kTransposeOrder, kSchedule, kTransposeSchedule, kSlots };

// The arguments of a product that have no gradient.
struct ProductPattern {
  at::Tensor crow, col;
  std::array<at::Tensor, kSlots> plans;
  std::vector<int64_t> size;
  bool csc, dense_first;

  // `c` may be undefined.
  at::Tensor multiply(const at::Tensor& values, const at::Tensor& b, const at::Tensor& c,
                      const c10::IValue& backend) const {
    static const Variants mm("mm"), addmm("addmm");
    const at::Tensor& order = plans[kTransposeOrder];
    const bool use_plan = order.defined() && csc != dense_first;
    const at::Tensor &offsets = use_plan ? plans[kTransposeCrow] : crow,
                     &indices = use_plan ? plans[kTransposeCol] : col;
    const at::Tensor entries = use_plan ? values.index_select(0, order) : values;
    const at::Tensor& schedule = plans[use_plan ? kTransposeSchedule : kSchedule];
    if (!c.defined())
      return mm.call({offsets, indices, entries, size, csc != use_plan, b, dense_first, backend}, schedule);
    return addmm.call({c, offsets, indices, entries, size, csc != use_plan, b, dense_first, 1, 1, backend},
                      schedule);
  }

  ProductPattern transposed() const { return {crow, col, plans, {size[1], size[0]}, !csc, dense_first}; }
};

at::Tensor as_matrix(const at::Tensor& x) {
  if (x.dim() == 2) return x;
  return x.reshape({c10::multiply_integers(x.sizes().slice(0, x.dim() - 1)), x.size(-1)});
}

struct CsrProduct : torch::autograd::Function<CsrProduct> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& values, const at::Tensor& b,
                            const std::optional<at::Tensor>& c, const ProductPattern& pattern,
                            const c10::IValue& backend) {
    context->set_materialize_grads(false);
    // Each factor serves only the other's gradient.
    variable_list saved{b.requires_grad() ? values : at::Tensor(), values.requires_grad() ? b : at::Tensor(),
                        pattern.crow, pattern.col};
    saved.insert(saved.end(), pattern.plans.begin(), pattern.plans.end());
    context->save_for_backward(std::move(saved));
    context->saved_data["pattern"] = std::vector<int64_t>{pattern.size[0], pattern.size[1], pattern.csc,
                                                          pattern.dense_first, c.has_value()};
    const at::AutoDispatchBelowAutograd guard;
    return pattern.multiply(values, b, c.value_or(at::Tensor()), backend);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const Variants sampled_mm("sampled_mm");
    variable_list result(5);
    if (!grads[0].defined()) return result;
    const at::Tensor grad = grads[0].layout() == at::kStrided ? grads[0] : grads[0].to_dense();
    const variable_list saved = context->get_saved_variables();
    const std::vector<int64_t> facts = context->saved_data["pattern"].toIntVector();
    const at::Tensor &values = saved[0], &b = saved[1];
    ProductPattern pattern{saved[2], saved[3], {}, {facts[0], facts[1]}, facts[2] != 0, facts[3] != 0};
    std::copy(saved.end() - kSlots, saved.end(), pattern.plans.begin());

    if (context->needs_input_grad(1))
      result[1] = pattern.transposed().multiply(values.conj(), grad, {}, "auto");
    if (context->needs_input_grad(0)) {
      const at::Tensor adjoint = as_matrix(b).conj().t(), rows = as_matrix(grad);
      result[0] =
          sampled_mm.call({pattern.crow, pattern.col, pattern.size, pattern.csc,
                           pattern.dense_first ? adjoint : rows, pattern.dense_first ? rows : adjoint},
                          pattern.plans[kSchedule]);
    }
    // Autograd sums it to the addend's shape.
    if (facts[4] != 0 && context->needs_input_grad(2)) result[2] = grad;
    return result;
  }
};

bool is_number_one(const c10::IValue& factor) {
  return factor.isInt() && factor.toInt() == 1;
}

}  // namespace

bool record_product(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const std::vector<c10::Argument>& schema = op.schema().arguments();
  const c10::ArrayRef<c10::IValue> all = torch::jit::last(stack, schema.size());
  for (const c10::IValue& argument : all) {
    if (argument.isTensor() && !needs_no_rule(argument.toTensor())) return false;
  }
  // [c,] crow, col, values, size, csc, b, dense_first, [beta, alpha,] backend [, plans]
  const bool has_addend = schema.front().name() == "c";
  const c10::ArrayRef<c10::IValue> factors = all.slice(has_addend), rest = factors.slice(has_addend ? 9 : 7);
  if (!factors[3].isIntList() || (has_addend && !(is_number_one(factors[7]) && is_number_one(factors[8]))))
    return false;
  ProductPattern pattern{factors[0].toTensor(),    factors[1].toTensor(), {},
                         factors[3].toIntVector(), factors[4].toBool(),   factors[6].toBool()};
  const c10::ArrayRef<c10::IValue> slots =
      rest.size() > 1 ? rest[1].toListRef() : c10::ArrayRef<c10::IValue>();
  for (size_t i = 0; i < std::min<size_t>(slots.size(), kSlots); ++i) {
    if (slots[i].isNone()) continue;
    if (!needs_no_rule(slots[i].toTensor())) return false;
    pattern.plans[i] = slots[i].toTensor();
  }
  const at::Tensor &values = factors[2].toTensor(), &b = factors[5].toTensor();
  if (pattern.size.size() != 2 || pattern.crow.dim() != 1 || pattern.col.dim() != 1 || values.dim() != 1 ||
      (pattern.dense_first ? b.dim() < 2 : b.dim() != 2)) {
    return false;
  }
  const std::optional<at::Tensor> c = has_addend ? std::optional(all[0].toTensor()) : std::nullopt;
  at::Tensor result = CsrProduct::apply(values, b, c, pattern, rest[0]);
  torch::jit::drop(stack, schema.size());
  stack.emplace_back(std::move(result));
  return true;
}

}  // namespace aten_csr::ops
