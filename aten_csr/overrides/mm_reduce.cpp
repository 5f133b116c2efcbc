// torch.sparse.mm(a, b, reduce) and its backward.
#include <ATen/OpMathType.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include "aten_csr/ops/checks.h"
#include "aten_csr/ops/ops.h"
#include "aten_csr/overrides/handlers.h"
#include "aten_csr/overrides/sparse_tensor.h"

namespace aten_csr::overrides {
namespace {

// Either is undefined unless it was asked for.
struct ReduceGradients {
  at::Tensor values, b;
};

struct Wanted {
  bool values, b;
};

bool is_reducible(const at::Tensor& sparse, const at::Tensor& b) {
  return is_compressed(sparse) && sparse.dim() == 2 && is_strided(b) && b.dim() == 2 &&
         ops::is_product_dtype(sparse.scalar_type());
}

ReduceGradients sum_backward(const ops::Compressed& a, const at::Tensor& b, const at::Tensor& grad,
                             Wanted wanted) {
  ReduceGradients result;
  if (wanted.values) result.values = ops::sampled_mm(a.pattern(), grad, b.mH());
  if (wanted.b) result.b = ops::mm({a.adjoint(), grad});
  return result;
}

ReduceGradients mean_backward(const ops::Compressed& a, const at::Tensor& b, const at::Tensor& grad,
                              Wanted wanted) {
  // Half types hold neither the counts nor the quotients well.
  const at::ScalarType wide = at::toOpMathType(grad.scalar_type());
  const at::Tensor share = grad.to(wide).div(a.crow.diff().clamp_min_(1).unsqueeze(1));
  return sum_backward(a.to(wide), wanted.values ? b.to(wide) : b, share, wanted);
}

// out[targets[i]] += weights[i] * grad[i], dropping the targets from `size` up to `limit`. As the transposed
// product of a matrix with one entry a row, it is repeatable and balanced, which atomic adds are not.
at::Tensor scatter_products(const at::Tensor& targets, const at::Tensor& weights, const at::Tensor& grad,
                            int64_t size, int64_t limit) {
  const at::Tensor crow = at::arange(targets.numel() + 1, targets.options());
  const ops::Compressed spread("mm", crow, targets.flatten(), weights.flatten(), {limit, targets.numel()},
                               true);
  return ops::mm({spread, grad.flatten()}).narrow(0, 0, size);
}

ReduceGradients winners_backward(const ops::Compressed& a, const at::Tensor& b, const at::Tensor& grad,
                                 const at::Tensor& winners, Wanted wanted) {
  // A winner of nnz means that none won. It finds an extra entry in an extra column.
  const at::Tensor entry = winners.to(at::kLong);
  const at::Tensor b_row = at::constant_pad_nd(a.col.to(at::kLong), {0, 1}, a.cols).take(entry);
  const int64_t width = b.size(1);
  ReduceGradients result;
  if (wanted.values) {
    const at::Tensor factors = a.cols > 0 ? b.gather(0, b_row.clamp_max(a.cols - 1)) : grad;
    result.values = scatter_products(entry, factors, grad, a.nnz(), a.nnz() + 1);
  }
  if (wanted.b) {
    const at::Tensor targets = at::arange(width, entry.options()).add(b_row, width);
    const at::Tensor factors = at::constant_pad_nd(a.values, {0, 1}).take(entry);
    result.b = scatter_products(targets, factors, grad, b.numel(), b.numel() + width).view(b.sizes());
  }
  return result;
}

ReduceGradients reduce_backward(const ops::Compressed& a, const at::Tensor& b, const at::Tensor& grad,
                                Reduce reduce, const at::Tensor& winners, Wanted wanted) {
  if (reduce == Reduce::Sum) return sum_backward(a, b, grad, wanted);
  if (a.csc) {
    // The forward pass worked on the CSR form.
    const auto [crow, col, positions] = ops::transpose_pattern(a);
    const ops::Compressed csr("mm", crow, col, a.values.index_select(0, positions), {a.rows, a.cols}, false);
    ReduceGradients result = reduce_backward(csr, b, grad, reduce, winners, wanted);
    if (wanted.values) {
      result.values = at::empty_like(result.values).index_copy_(0, positions.to(at::kLong), result.values);
    }
    return result;
  }
  if (reduce == Reduce::Mean) return mean_backward(a, b, grad, wanted);
  TORCH_CHECK(winners.sizes() == grad.sizes(), "mm: expected winning entries of shape ", grad.sizes(),
              ", but got ", winners.sizes());
  return winners_backward(a, b, grad, winners, wanted);
}

}  // namespace

Results mm_reduce(const Call& call) {
  const at::Tensor &sparse = call.tensor(0), &b = call.tensor(1);
  if (!is_reducible(sparse, b)) return {};
  const bool keep_winners = at::GradMode::is_enabled() && (sparse.requires_grad() || b.requires_grad());
  const Reduce reduce = ops::parse_reduce(call[2].toStringView());
  auto [out, winners] = ops::mm_reduce(arrays_of("mm", sparse), b, reduce, keep_winners);
  return {std::move(out), std::move(winners)};
}

Results mm_reduce_backward(const Call& call) {
  const at::Tensor &sparse = call.tensor(0), &grad = call.tensor(1), &b = call.tensor(2);
  if (!is_reducible(sparse, b) || !is_strided(grad)) return {};
  const ops::Compressed a = arrays_of("mm", sparse);
  TORCH_CHECK(b.size(0) == a.cols && grad.sizes() == at::IntArrayRef({a.rows, b.size(1)}),
              "mm: a gradient of shape ", grad.sizes(), " does not belong to a product of ", sparse.sizes(),
              " and ", b.sizes());
  const c10::List<bool> mask = call[5].toBoolList();
  const Wanted wanted{mask[0], mask[1]};
  const ReduceGradients result =
      reduce_backward(a, b, grad, ops::parse_reduce(call[3].toStringView()), call.tensor(4), wanted);
  return {wanted.values ? with_shared_pattern(a, result.values.to(a.dtype())) : at::Tensor(),
          wanted.b ? result.b.to(b.scalar_type()) : at::Tensor()};
}

}  // namespace aten_csr::overrides
