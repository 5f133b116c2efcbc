#include <ATen/ExpandUtils.h>
#include <ATen/native/BinaryOps.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/add.h>
#include <ATen/ops/scalar_tensor.h>

#include "aten_csr/ops/checks.h"
#include "aten_csr/ops/ops.h"
#include "aten_csr/ops/registration.h"

namespace aten_csr::ops {
namespace {

bool is_one(const c10::Scalar& scalar) {
  return scalar.isBoolean() ? scalar.toBool() : scalar.equal(1);
}

// beta * x + alpha * a with its arguments checked, and the result's dtype and shape.
class Addition {
 public:
  Addition(const at::Tensor& x, const c10::Scalar& beta, const Compressed& a, const c10::Scalar& alpha)
      : x_(x), a_(a), beta_(beta), alpha_(alpha), dtype_(a.dtype()), frame_(a.frame()) {
    if (x.scalar_type() != dtype_) dtype_ = at::native::result_type({x, a.values});
    TORCH_CHECK_NOT_IMPLEMENTED(is_product_dtype(dtype_) || dtype_ == at::kBool || dtype_ == at::kComplexHalf,
                                "\"add\" not implemented for '", dtype_, "'");
    at::native::alpha_check(dtype_, alpha);
    at::native::alpha_check(dtype_, beta);
    // As in dense operators, a CPU tensor without dimensions goes with any device.
    if (x.dim() == 0 && x.is_cpu() && !a.device().is_cpu()) {
      x_ = at::scalar_tensor(x.item(), a.values.options().dtype(dtype_));
    }
    common_device("add", {&x_, &a.values});
    if (x.sizes() != at::IntArrayRef(frame_.sizes)) broadcast();
  }

  at::IntArrayRef sizes() const { return frame_.sizes; }
  at::ScalarType dtype() const { return dtype_; }

  at::Tensor compute() const {
    Dense out = frame_.allocate(dtype_, a_.device());
    write(out, Output::Fresh);
    return std::move(out.data);
  }

  void compute_into(const at::Tensor& out) const {
    const std::optional<Dense> view = frame_.view(out);
    if (view && out.scalar_type() == dtype_ && !may_overlap(out, {&a_.crow, &a_.col, &a_.values}) &&
        (!may_overlap(out, {&x_}) || is_x(*view))) {
      write(*view, Output::Visible);
    } else {
      out.copy_(compute());
    }
  }

 private:
  void broadcast() {
    const at::DimVector sizes = at::infer_size_dimvector(x_.sizes(), frame_.sizes);
    const int64_t batch_dim = sizes.size() - 2 - a_.dense_dim;
    repeats_entries_ =
        at::IntArrayRef(sizes).slice(batch_dim) != at::IntArrayRef(frame_.sizes).slice(frame_.batch_dim);
    frame_.sizes = sizes;
    frame_.batch_dim = batch_dim;
  }

  // `x` where a back end can read it as it lies.
  std::optional<Dense> view_of_x() const {
    return x_.scalar_type() == dtype_ ? frame_.view(x_) : std::nullopt;
  }

  bool is_x(const Dense& out) const {
    const std::optional<Dense> x = view_of_x();
    return x && x->is_same_view(out);
  }

  void write(const Dense& out, Output output) const {
    at::Tensor result = out.data;
    if (repeats_entries_) {
      // The dense form of `a` is smaller than the result.
      const at::Tensor dense = to_dense(a_, {}, dtype_);
      if (is_one(alpha_)) {
        at::add_out(result, dense, x_, beta_);
      } else {
        at::add_out(result, is_one(beta_) ? x_ : x_.to(dtype_).mul(beta_), dense, alpha_);
      }
      return;
    }
    const Sparse stored = a_.to(dtype_).stored(frame_.batch());
    const bool scales_both = !is_one(beta_) && !is_one(alpha_);
    std::optional<Dense> x = view_of_x();
    if (!x || scales_both) {
      // The output is the scratch space in which `x` is cast, gathered or scaled.
      if (output == Output::Visible) check_indices_before_write(a_);
      result.copy_(x_);
      if (scales_both) result.mul_(dtype_ == at::kBool ? c10::Scalar(beta_.toBool()) : beta_);
      x = out;
    }
    ATEN_CSR_BACKEND(a_.device(), add)(a_.as_stored(*x), scales_both ? c10::Scalar(1) : beta_, stored, alpha_,
                                       a_.as_stored(out), output);
  }

  at::Tensor x_;
  const Compressed& a_;
  const c10::Scalar &beta_, &alpha_;
  at::ScalarType dtype_;
  Frame frame_;
  bool repeats_entries_ = false;  // `a` broadcasts along its rows, columns or dense dimensions.
};

}  // namespace

at::Tensor add(const at::Tensor& x, const c10::Scalar& beta, const Compressed& a, const c10::Scalar& alpha) {
  return Addition(x, beta, a, alpha).compute();
}

void add_out(const at::Tensor& x, const c10::Scalar& beta, const Compressed& a, const c10::Scalar& alpha,
             const at::Tensor& out) {
  common_device("add", {&out, &a.values});
  const Addition sum(x, beta, a, alpha);
  check_can_cast(sum.dtype(), out);
  check_output(out, sum.sizes(), &x, {&a.crow, &a.col, &a.values});
  resize_output(out, sum.sizes(), a);
  sum.compute_into(out);
}

namespace {

at::Tensor add_op(const at::Tensor& x, const at::Tensor& crow, const at::Tensor& col,
                  const at::Tensor& values, at::IntArrayRef size, bool csc, int64_t dense_dim,
                  const c10::Scalar& beta, const c10::Scalar& alpha) {
  const KernelScope scope;
  return add(x, beta, {"add", crow, col, values, size, csc, dense_dim}, alpha);
}

void add_out_op(const at::Tensor& x, const at::Tensor& crow, const at::Tensor& col, const at::Tensor& values,
                at::IntArrayRef size, bool csc, int64_t dense_dim, const c10::Scalar& beta,
                const c10::Scalar& alpha, at::Tensor& out) {
  const Compressed a("add", crow, col, values, size, csc, dense_dim);
  write_in_place(out, [&] { add_out(x, beta, a, alpha, out); });
}

void add_in_place_op(at::Tensor& x, const at::Tensor& crow, const at::Tensor& col, const at::Tensor& values,
                     at::IntArrayRef size, bool csc, int64_t dense_dim, const c10::Scalar& alpha) {
  add_out_op(x, crow, col, values, size, csc, dense_dim, 1, alpha, x);
}

}  // namespace

ATEN_CSR_KERNEL("add", add_op)
ATEN_CSR_MUTATING_KERNEL("_add_out", add_out_op)
ATEN_CSR_MUTATING_KERNEL("_add_", add_in_place_op)

}  // namespace aten_csr::ops
