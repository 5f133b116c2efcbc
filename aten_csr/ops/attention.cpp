#include "aten_csr/backend/attention.h"

#include "aten_csr/ops/checks.h"
#include "aten_csr/ops/compressed.h"
#include "aten_csr/ops/registration.h"

namespace aten_csr::ops {
namespace {

using Optional = std::optional<at::Tensor>;

constexpr const char* op = "attention";

#ifdef ATEN_CSR_WITH_CUDA
constexpr auto* kForward = &cuda::attention;
constexpr auto* kBackward = &cuda::attention_backward;
#else
constexpr decltype(&cuda::attention) kForward = nullptr;
constexpr decltype(&cuda::attention_backward) kBackward = nullptr;
#endif

// `x`, ready for the back end if it has these sizes and the dtype and device of `v`.
at::Tensor checked(const char* name, const at::Tensor& x, at::IntArrayRef sizes, const at::Tensor& v) {
  TORCH_CHECK(x.sizes() == sizes, op, ": expected ", name, " to have shape ", sizes, ", but got ", x.sizes());
  check_same_dtype(op, x, v);
  common_device(op, {&x, &v});
  return resolve_bits(x);
}

Sparse one_pattern(const at::Tensor& crow, const at::Tensor& col, at::IntArrayRef size, const at::Tensor& v) {
  const Compressed a(op, crow, col, at::Tensor(), size, false);
  common_device(op, {&crow, &v});
  TORCH_CHECK(a.batch.empty(), op, ": expected one pattern, but got a batch of ", at::IntArrayRef(a.batch));
  return a.stored({});
}

Attention checked_call(const at::Tensor& crow, const at::Tensor& col, at::IntArrayRef size,
                       std::string_view score, const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                       const Optional& weight, const Optional& bias, double factor, double dropout_p,
                       const Optional& seed) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      v.is_cuda(), op, ": the fused operator runs on CUDA alone. Trace the model again on ", v.device());
  TORCH_CHECK(weight ? score == "gatv2" : score == "dot" || score == "gat", op,
              ": expected the score dot or gat without a weight, or gatv2 with one, but got ", score);
  Attention call{one_pattern(crow, col, size, v), weight           ? Score::GatV2
                                                  : score == "dot" ? Score::Dot
                                                                   : Score::Gat};
  const at::ScalarType dtype = v.scalar_type();
  TORCH_CHECK_NOT_IMPLEMENTED(dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16, op,
                              ": the fused operator is not implemented for ", dtype);
  TORCH_CHECK(q.dim() == 3 && v.dim() == 3, op, ": expected q and v to be [heads, nodes, depth], but got ",
              q.sizes(), " and ", v.sizes());
  const int64_t heads = v.size(0), depth = call.score == Score::Gat ? 1 : q.size(2);
  TORCH_CHECK(std::max(depth, v.size(2)) <= kMaxAttentionDepth && heads <= kMaxAttentionHeads &&
                  std::max(call.a.rows, call.a.cols) <= INT32_MAX,
              op, ": q ", q.sizes(), " and v ", v.sizes(), " are too large for the fused operator");
  call.q = checked("q", q, {heads, call.a.rows, depth}, v);
  call.k = checked("k", k, {heads, call.a.cols, depth}, v);
  call.v = checked("v", v, {heads, call.a.cols, v.size(2)}, v);
  if (weight) call.weight = checked("weight", *weight, {heads, depth}, v).unsqueeze(1);
  if (bias) call.bias = checked("bias", *bias, {heads, call.a.nnz}, v);
  call.factor = factor, call.dropout_p = dropout_p;
  TORCH_CHECK(seed
                  ? 0 <= dropout_p && dropout_p <= 1 && seed->numel() == 1 && seed->scalar_type() == at::kLong
                  : dropout_p == 0,
              op, ": dropout takes a probability and one int64 as its seed");
  if (seed) call.seed = resolve_bits(*seed);
  common_device(op, {&call.seed, &v});
  if (kForward == nullptr) refuse_device(v.device());
  return call;
}

at::Tensor attention_op(const at::Tensor& crow, const at::Tensor& col, at::IntArrayRef size,
                        std::string_view score, const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                        const Optional& weight, const Optional& bias, double factor, double dropout_p,
                        const Optional& seed, const Optional&, const Optional&, const Optional&,
                        const Optional& rows, const Optional& rows_crow, const Optional& rows_col) {
  const KernelScope scope;
  Attention call = checked_call(crow, col, size, score, q, k, v, weight, bias, factor, dropout_p, seed);
  // A bias and dropout go by the entries' positions, which reordering changes.
  if (rows && rows_crow && rows_col && !bias && !seed) {
    common_device(op, {&*rows, &v});
    TORCH_CHECK(rows->scalar_type() == at::kInt && rows->numel() == size[0], op,
                ": rows does not belong to this pattern");
    call.a = one_pattern(*rows_crow, *rows_col, size, v);
    call.row_nodes = resolve_bits(*rows).contiguous();
  }
  return kForward(call);
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor> attention_backward_op(
    const at::Tensor& crow, const at::Tensor& col, at::IntArrayRef size, std::string_view score,
    const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const Optional& weight,
    const Optional& bias, double factor, double dropout_p, const Optional& seed, const at::Tensor& t_crow,
    const at::Tensor& t_col, const at::Tensor& order, const at::Tensor& grad, bool wants_bias) {
  const KernelScope scope;
  const Attention call = checked_call(crow, col, size, score, q, k, v, weight, bias, factor, dropout_p, seed);
  const Sparse transpose = one_pattern(t_crow, t_col, {size[1], size[0]}, v);
  common_device(op, {&order, &v});
  TORCH_CHECK(
      transpose.nnz == call.a.nnz && order.sizes() == col.sizes() && is_index_dtype(order.scalar_type()), op,
      ": t_col and order do not belong to this pattern");
  auto grads = kBackward(call, transpose, resolve_bits(order).contiguous(),
                         checked("grad", grad, {v.size(0), size[0], v.size(2)}, v), wants_bias && bias);
  for (at::Tensor& each : grads) {
    if (!each.defined()) each = allocate({0}, v.scalar_type(), v.device());
  }
  return {grads[0], grads[1], grads[2], grads[3], grads[4]};
}

}  // namespace

// A CSR pattern and the fields of backend/attention.h, but `weight` is [heads, depth].
#define ATTENTION                                                                                      \
  "Tensor crow, Tensor col, SymInt[2] size, str score, Tensor q, Tensor k, Tensor v, Tensor? weight, " \
  "Tensor? bias, float factor, float dropout_p, Tensor? seed"

// Only its derivative reads the Transpose plan. The last three are the pattern with its rows in another
// order. attention_node.cpp has its Autograd kernel.
ATEN_CSR_OPERATOR(NoDerivative, attention_op,
                  "_attention(" ATTENTION
                  ", Tensor? t_crow, Tensor? t_col, Tensor? order, Tensor? rows=None, Tensor? "
                  "rows_crow=None, Tensor? rows_col=None) -> Tensor")
// The gradients of q, k, v, weight and bias. One that is absent has no elements.
ATEN_CSR_OPERATOR(NoDerivative, attention_backward_op,
                  "_attention_backward(" ATTENTION
                  ", Tensor t_crow, Tensor t_col, Tensor order, Tensor grad, "
                  "bool wants_bias) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")

}  // namespace aten_csr::ops
