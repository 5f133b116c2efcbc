#include <ATen/ExpandUtils.h>

#include "aten_csr/backend/sampled_mm.h"
#include "aten_csr/backend/scheduled.h"
#include "aten_csr/ops/checks.h"
#include "aten_csr/ops/ops.h"
#include "aten_csr/ops/registration.h"
#include "aten_csr/ops/schedule.h"

namespace aten_csr::ops {
namespace {

// `schedule` may be undefined, and must be unless alpha is 1 and beta 0.
at::Tensor sample(const Compressed& a, const at::Tensor& x, const at::Tensor& y, const c10::Scalar& alpha,
                  const c10::Scalar& beta, const at::Tensor& schedule) {
  constexpr const char* op = "sampled_mm";
  const c10::Device device = common_device(op, {&a.crow, &x, &y});
  TORCH_CHECK(a.dense_dim == 0, op, ": the sparse operand cannot have dense dimensions");
  TORCH_CHECK(x.dim() >= 2 && y.dim() >= 2, op, ": expected two matrices, but got shapes ", x.sizes(),
              " and ", y.sizes());
  TORCH_CHECK(x.size(-1) == y.size(-2), "mat1 and mat2 shapes cannot be multiplied (", x.size(-2), "x",
              x.size(-1), " and ", y.size(-2), "x", y.size(-1), ")");
  TORCH_CHECK(x.size(-2) == a.rows && y.size(-1) == a.cols, op, ": the product is ", x.size(-2), "x",
              y.size(-1), ", but the sparse operand is ", a.rows, "x", a.cols);
  check_same_dtype(op, x, y);
  if (a.values.defined()) check_same_dtype(op, a.values, x);
  check_product_dtype(op, x.scalar_type());

  const at::DimVector batch =
      at::infer_size_dimvector(a.batch, at::infer_size_dimvector(leading_sizes(x, 2), leading_sizes(y, 2)));
  const Dense left = Frame(batch, a.rows, x.size(-1)).read(x),
              right = Frame(batch, y.size(-2), a.cols).read(y);
  at::Tensor out = allocate(joined(batch, a.nnz()), x.scalar_type(), device);
  // CSC stores the transpose, and (x @ y).T is y.T @ x.T.
  const Dense first = a.csc ? right.transposed() : left, second = a.csc ? left.transposed() : right;
  if (schedule.defined()) {
    ATEN_CSR_BACKEND(device, scheduled_sampled_mm)(a.stored(batch), checked_schedule(op, a, schedule), first,
                                                   second, out);
  } else {
    ATEN_CSR_BACKEND(device, sampled_mm)(a.stored(batch), first, second, alpha, beta, out);
  }
  return out;
}

// `schedule` is one tensor or none.
template <typename... Schedule>
at::Tensor sampled_mm_op(const at::Tensor& crow, const at::Tensor& col, at::IntArrayRef size, bool csc,
                         const at::Tensor& x, const at::Tensor& y, const Schedule&... schedule) {
  const KernelScope scope;
  return sample({"sampled_mm", crow, col, at::Tensor(), size, csc}, x, y, 1, 0, {schedule...});
}

}  // namespace

at::Tensor sampled_mm(const Compressed& a, const at::Tensor& x, const at::Tensor& y, const c10::Scalar& alpha,
                      const c10::Scalar& beta) {
  return sample(a, x, y, alpha, beta, {});
}

// The values [..., nnz] of x @ y at the stored positions.
ATEN_CSR_OPERATOR(
    PythonRule, sampled_mm_op<>,
    "sampled_mm(Tensor crow, Tensor col, SymInt[2] size, bool csc, Tensor x, Tensor y) -> Tensor")
ATEN_CSR_OPERATOR(PythonRule, sampled_mm_op<at::Tensor>,
                  "_sampled_mm_scheduled(Tensor crow, Tensor col, SymInt[2] size, bool csc, Tensor x, Tensor "
                  "y, Tensor schedule) -> Tensor")

}  // namespace aten_csr::ops
