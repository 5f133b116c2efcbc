// Sparse tensors share their Autograd keys with dense ones, which a boxed kernel there would slow down. A
// gate has its operator's C++ signature and no state: it tests one bit, and passes a dense call on as it
// came.
#include "aten_csr/overrides/gates.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_has_compatible_shallow_copy_type_native.h>
#include <ATen/ops/_log_softmax_ops.h>
#include <ATen/ops/_softmax_ops.h>
#include <ATen/ops/_sparse_log_softmax_ops.h>
#include <ATen/ops/_sparse_softmax_ops.h>
#include <ATen/ops/cat_ops.h>
#include <ATen/ops/dropout_native.h>
#include <ATen/ops/elu_ops.h>
#include <ATen/ops/gelu_ops.h>
#include <ATen/ops/hardtanh_ops.h>
#include <ATen/ops/leaky_relu_ops.h>
#include <ATen/ops/linalg_vector_norm_ops.h>
#include <ATen/ops/matmul_native.h>
#include <ATen/ops/silu_ops.h>
#include <ATen/ops/std_mean_ops.h>
#include <ATen/ops/var_mean_ops.h>
#include <torch/library.h>

#include "aten_csr/overrides/gradients.h"
#include "aten_csr/overrides/routes.h"
#include "aten_csr/overrides/sparse_tensor.h"
#include "aten_csr/overrides/table.h"

namespace aten_csr::overrides {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

// Whether a call with a sparse operand goes to its route. Otherwise PyTorch's formula differentiates it.
using Condition = bool(Arguments);

// For views: autograd must not take our copy for one.
bool always(Arguments) {
  return true;
}

// The formula cannot give a dense factor a sparse gradient, undo broadcasting, change the layout, or add up
// duplicates.
bool mul_formula_fails(Arguments arguments) {
  const at::Tensor &a = arguments[0].toTensor(), &b = arguments[1].toTensor();
  if (a.dim() == 0 || b.dim() == 0 || !needs_gradient(arguments)) return false;
  if (a.sizes() != b.sizes() || a.is_complex() != b.is_complex()) return true;
  return is_strided(a) ? a.requires_grad() : is_strided(b) ? b.requires_grad() : !pytorch_intersects(a, b);
}

bool add_formula_fails(Arguments arguments) {
  const at::Tensor &a = arguments[0].toTensor(), &b = arguments[1].toTensor();
  return is_compressed(a) && is_compressed(b) && a.layout() != b.layout() && needs_gradient(arguments);
}

// A product of two sparse tensors is CSR, which the gradient of a CSC factor must not be.
bool mm_formula_fails(Arguments arguments) {
  const auto is_learned_csc = [](const at::Tensor& t) {
    return t.layout() == at::kSparseCsc && t.requires_grad();
  };
  return !any_tensor(arguments, is_strided) && any_tensor(arguments, is_learned_csc) &&
         needs_gradient(arguments);
}

Results pass_gate(const char* name, const char* overload, Condition* condition, Arguments arguments) {
  if (!has_plain_arguments(arguments) || is_on_other_gpu(arguments) || !condition(arguments)) return {};
  const c10::OperatorName op(name, overload);
  Results results = call_route(op, arguments);
  if (!results.empty()) count_hit(op);
  return results;
}

c10::OperatorHandle find_overload(const char* name, const char* overload) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
}

template <class Op, Condition* condition, class Signature = typename Op::schema>
struct Gate;

template <class Op, Condition* condition, class Result, class... Args>
struct Gate<Op, condition, Result(Args...)> {
  C10_ALWAYS_INLINE static Result call(DispatchKeySet keys, Args... args) {
    // PyTorch registers one derivative for all Autograd keys, so AutogradOther still leads to it.
    constexpr DispatchKeySet kAfterGate(DispatchKeySet::FULL_AFTER, DispatchKey::AutogradFunctionality);
    const DispatchKeySet past_gate = (keys & kAfterGate).add(DispatchKey::AutogradOther);
    if (C10_UNLIKELY(keys.has(DispatchKey::SparseCsr))) return call_sparse(past_gate, args...);
    // Inlined, unlike Op::redispatch.
    static const auto op = find_overload(Op::name, Op::overload_name).template typed<Result(Args...)>();
    return op.redispatch(past_gate, std::forward<Args>(args)...);
  }

  C10_NOINLINE static Result call_sparse(DispatchKeySet past_gate, const Args&... args) {
    // Kept past the redispatch, since PyTorch takes the GIL to add or drop a tensor's second reference.
    const std::array<c10::IValue, sizeof...(Args)> arguments{c10::IValue(args)...};
    const Results results = pass_gate(Op::name, Op::overload_name, condition, arguments);
    if (results.empty()) return Op::redispatch(past_gate, args...);
    if constexpr (std::is_same_v<Result, at::Tensor>) {
      return results[0];
    } else {
      return {results[0], results[1]};
    }
  }
};

void add_gate(torch::Library& library, DispatchKey key, const std::string& name, const std::string& overload,
              torch::CppFunction gate) {
  // The way past the gate would skip another library's derivative.
  if (find_overload(name.c_str(), overload.c_str()).hasKernelForDispatchKey(key)) return;
  library.impl((overload.empty() ? name : name + "." + overload).c_str(),
               torch::dispatch(key, std::move(gate)));
}

template <Condition* condition, class... Ops>
void add_gates(torch::Library& library, DispatchKey key) {
  (add_gate(library, key, Ops::name, Ops::overload_name,
            torch::CppFunction(TORCH_FN((Gate<Ops, condition>::call)))),
   ...);
}

// PyTorch folds a batch into one `mm` if the matrix is learned or the batch is a view of one matrix.
bool matmul_fails(Arguments arguments) {
  const at::Tensor &a = arguments[0].toTensor(), &b = arguments[1].toTensor();
  const at::Tensor &sparse = is_strided(a) ? b : a, &other = is_strided(a) ? a : b;
  if (sparse.dim() != 2 || !is_strided(other)) return true;
  return !sparse.requires_grad() && !(is_strided(a) && a.is_contiguous());
}

at::Tensor gated_matmul(const at::Tensor& a, const at::Tensor& b) {
  if (C10_UNLIKELY((a.key_set() | b.key_set()).has(DispatchKey::SparseCsr)) &&
      std::max(a.dim(), b.dim()) > 2) {
    if (Results results = pass_gate("aten::matmul", "", matmul_fails, {a, b}); !results.empty())
      return results[0];
  }
  return at::native::matmul(a, b);
}

at::Tensor gated_dropout(const at::Tensor& a, double p, bool train) {
  if (C10_UNLIKELY(a.key_set().has(DispatchKey::SparseCsr)) && train && p != 0) {
    if (Results results = pass_gate("aten::dropout", "", always, {a, p, train}); !results.empty())
      return results[0];
  }
  return at::native::dropout(a, p, train);
}

// `a.data = b` asks this first. It would take the dtype, device and shape of `b`, and keep the arrays of `a`.
bool can_set_data(const at::Tensor& a, const at::Tensor& b) {
  if (!at::native::_has_compatible_shallow_copy_type(a, b)) return false;
  return !is_compressed(a) || !is_plain(a) || !is_plain(b) || have_same_arrays(a, b);
}

}  // namespace

void add_autograd_gates(torch::Library& library, DispatchKey key) {
  namespace op = at::_ops;
  add_gates<needs_gradient, op::asin, op::asinh, op::atan, op::atanh, op::erf, op::erfinv, op::expm1,
            op::log1p, op::sgn, op::sin, op::sinh, op::sqrt, op::tan, op::tanh, op::nan_to_num, op::elu,
            op::gelu, op::hardtanh, op::leaky_relu, op::silu, op::clamp, op::clamp_min, op::clamp_max,
            op::pow_Tensor_Scalar, op::div_Tensor, op::maximum, op::minimum>(library, key);
  add_gates<needs_gradient, op::sum_dim_IntList, op::mean, op::mean_dim, op::var_correction,
            op::std_correction, op::var_mean_correction, op::std_mean_correction, op::amax, op::amin, op::max,
            op::max_dim, op::min, op::min_dim, op::norm_Scalar, op::norm_ScalarOpt_dim,
            op::norm_ScalarOpt_dim_dtype, op::norm_ScalarOpt_dtype, op::linalg_vector_norm, op::trace,
            op::_softmax, op::_log_softmax, op::_sparse_softmax, op::_sparse_log_softmax>(library, key);
  add_gates<needs_gradient, op::select_int, op::index_Tensor, op::index_select, op::tril, op::triu, op::cat>(
      library, key);
  add_gates<always, op::slice_Tensor, op::diagonal>(library, key);
  add_gates<mul_formula_fails, op::mul_Tensor>(library, key);
  add_gates<add_formula_fails, op::add_Tensor, op::sub_Tensor>(library, key);
  add_gates<mm_formula_fails, op::mm>(library, key);
}

void add_composite_gates(torch::Library& library) {
  constexpr DispatchKey kComposite = DispatchKey::CompositeImplicitAutograd;
  library.impl("matmul", kComposite, TORCH_FN(gated_matmul));
  library.impl("dropout", kComposite, TORCH_FN(gated_dropout));
  library.impl("_has_compatible_shallow_copy_type", kComposite, TORCH_FN(can_set_data));
}

}  // namespace aten_csr::overrides
