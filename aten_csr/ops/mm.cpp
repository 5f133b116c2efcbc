#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "aten_csr/backend/scheduled.h"
#include "aten_csr/ops/checks.h"
#include "aten_csr/ops/ops.h"
#include "aten_csr/ops/registration.h"
#include "aten_csr/ops/schedule.h"

namespace aten_csr::ops {
namespace {

const char* name_of(const Product& product) {
  return product.c != nullptr ? "addmm" : "mm";
}

// `b`'s rows and columns; a vector lacks the one that is not summed over.
std::pair<std::optional<int64_t>, std::optional<int64_t>> matrix_sizes(const Product& product) {
  const at::Tensor& b = product.b;
  if (b.dim() > 1) return {b.size(-2), b.size(-1)};
  if (product.dense_first) return {std::nullopt, b.size(0)};
  return {b.size(0), std::nullopt};
}

// Checks the operands and returns the result's frame.
Frame check_product(const Product& product) {
  const char* op = name_of(product);
  const Compressed& a = product.a;
  const at::Tensor& b = product.b;
  const c10::Device device = common_device(op, {&a.values, &b, product.c});
  TORCH_CHECK(product.backend != MmBackend::Cusparse || device.is_cuda(), op,
              ": backend=\"cusparse\" needs CUDA tensors, but got tensors on ", device);
  TORCH_CHECK(a.dense_dim == 0, op, ": a sparse operand with dense dimensions cannot be multiplied");
  TORCH_CHECK(b.dim() >= 1, op, ": expected the dense operand to have at least one dimension");

  const auto [b_rows, b_cols] = matrix_sizes(product);
  if (product.dense_first) {
    TORCH_CHECK(b_cols == a.rows, "mat1 and mat2 shapes cannot be multiplied (", b_rows.value_or(1), "x",
                *b_cols, " and ", a.rows, "x", a.cols, ")");
  } else {
    TORCH_CHECK(b_rows == a.cols, "mat1 and mat2 shapes cannot be multiplied (", a.rows, "x", a.cols, " and ",
                *b_rows, "x", b_cols.value_or(1), ")");
  }
  check_same_dtype(op, a.values, b);
  check_product_dtype(op, a.dtype());

  const at::DimVector batch = b.dim() > 2 ? at::infer_size_dimvector(a.batch, leading_sizes(b, 2)) : a.batch;
  Frame result = product.dense_first ? Frame(batch, b_rows, a.cols) : Frame(batch, a.rows, b_cols);
  if (product.c != nullptr) {
    check_same_dtype(op, *product.c, b);
    TORCH_CHECK(at::is_expandable_to(product.c->sizes(), result.sizes), op, ": the addend of shape ",
                product.c->sizes(), " does not broadcast to the product's shape ",
                at::IntArrayRef(result.sizes));
  }
  return result;
}

bool reads_addend(const Product& product) {
  return product.c != nullptr && product.beta.toComplexDouble() != 0.0;
}

bool batch_extends_rows(const Dense& x) {
  return x.rows == 1 || x.batch_stride == x.rows * x.row_stride;
}

void merge_batch_into_rows(Dense& x) {
  if (x.rows == 1) x.row_stride = x.batch_stride;
  x.rows *= std::exchange(x.batch, 1);
  x.batch_stride = x.rows * x.row_stride;
}

// `schedule` may be undefined.
void multiply(const Product& product, const Frame& result, MmOptions options, Dense out, Output output,
              const at::Tensor& schedule = {}) {
  const Compressed& a = product.a;
  const auto [b_rows, b_cols] = matrix_sizes(product);
  Dense b = Frame(result.batch(), b_rows, b_cols).read(product.b);
  Sparse stored = a.stored(result.batch());
  options.transposed = a.csc != product.dense_first;
  options.alpha = product.alpha;
  options.backend = product.backend;
  std::optional<Dense>& c = options.c;
  if (reads_addend(product)) {
    options.beta = product.beta;
    c = result.read(*product.c);
  }

  if (product.dense_first) {
    // A batch of tokens against one weight is one wide product, which reads the weight once.
    if (stored.batch > 1 && a.batch.empty() && batch_extends_rows(b) && batch_extends_rows(out) &&
        (!c || batch_extends_rows(*c))) {
      stored.batch = 1;
      merge_batch_into_rows(b);
      merge_batch_into_rows(out);
      if (c) merge_batch_into_rows(*c);
    }
    // b @ a is the transpose of a.T @ b.T.
    b = b.transposed();
    out = out.transposed();
    if (c) c = c->transposed();
  }
  if (!schedule.defined() || options.transposed)
    return ATEN_CSR_BACKEND(a.device(), mm)(stored, b, options, out, output);
  ATEN_CSR_BACKEND(a.device(), scheduled_mm)(stored, checked_schedule(name_of(product), a, schedule), b,
                                             options, out, output);
}

at::Tensor compute(const Product& product, const at::Tensor& schedule) {
  const Frame result = check_product(product);
  Dense out = result.allocate(product.a.dtype(), product.a.device());
  multiply(product, result, {}, out, Output::Fresh, schedule);
  return std::move(out.data);
}

void compute_out(const Product& product, const at::Tensor& schedule, const at::Tensor& out) {
  const Compressed& a = product.a;
  const Frame result = check_product(product);
  common_device(name_of(product), {&a.values, &out});
  TORCH_CHECK(out.scalar_type() == a.dtype(), "Expected out tensor to have dtype ", a.dtype(), ", but got ",
              out.scalar_type(), " instead");
  const TensorRefs factors = {&a.crow, &a.col, &a.values, &product.b};
  out.mutable_data_ptr();  // Until it is materialised, a lazy clone seems to overlap its source.
  check_output(out, result.sizes, product.c, factors);
  resize_output(out, result.sizes, a);

  const std::optional<Dense> view = result.view(out);
  bool is_safe = view && !may_overlap(out, factors);
  if (is_safe && reads_addend(product) && may_overlap(out, {product.c})) {
    const std::optional<Dense> c = result.view(*product.c);
    is_safe = c && c->is_same_view(*view);
  }
  if (is_safe) {
    multiply(product, result, {}, *view, Output::Visible, schedule);
  } else {
    out.copy_(compute(product, schedule));
  }
}

}  // namespace

at::Tensor mm(const Product& product) {
  return compute(product, {});
}

void mm_out(const Product& product, const at::Tensor& out) {
  compute_out(product, {}, out);
}

Reduce parse_reduce(const char* op, std::string_view name) {
  if (name == "sum") return Reduce::Sum;
  if (name == "mean") return Reduce::Mean;
  if (name == "amax" || name == "max") return Reduce::Amax;
  TORCH_CHECK(name == "amin" || name == "min", op,
              ": expected reduce to be \"sum\", \"mean\", \"amax\" or \"amin\", but got \"", name, '"');
  return Reduce::Amin;
}

std::tuple<at::Tensor, at::Tensor> mm_reduce(const Compressed& a, const at::Tensor& b, Reduce reduce,
                                             bool keep_winners) {
  if (a.csc && reduce != Reduce::Sum) return mm_reduce(recompress(a), b, reduce, keep_winners);
  const Product product{a, b};
  const Frame result = check_product(product);
  const bool compares = reduce == Reduce::Amax || reduce == Reduce::Amin;
  TORCH_CHECK_NOT_IMPLEMENTED(reduce != Reduce::Mean || !c10::isIntegralType(a.dtype(), true),
                              "mm: reduce=\"mean\" needs a floating-point or complex dtype, but got ",
                              a.dtype());
  TORCH_CHECK_NOT_IMPLEMENTED(!compares || c10::isFloatingType(a.dtype()),
                              "mm: reduce=\"amax\" and \"amin\" need a floating-point dtype, but got ",
                              a.dtype());

  MmOptions options;
  options.reduce = reduce;
  const bool has_winners = compares && keep_winners;
  at::Tensor winners =
      allocate(has_winners ? result.sizes : at::DimVector{0}, a.col.scalar_type(), a.device());
  if (has_winners) options.winners = winners;
  Dense out = result.allocate(a.dtype(), a.device());
  multiply(product, result, std::move(options), out, Output::Fresh);
  return {std::move(out.data), std::move(winners)};
}

namespace {

MmBackend parse_backend(std::string_view name) {
  if (name == "auto") return MmBackend::Auto;
  if (name == "native") return MmBackend::Native;
  TORCH_CHECK(name == "cusparse",
              "mm: expected backend to be \"auto\", \"native\" or \"cusparse\", but got \"", name, '"');
  return MmBackend::Cusparse;
}

// `schedule` is one tensor or none.
template <typename... Schedule>
at::Tensor mm_op(const at::Tensor& crow, const at::Tensor& col, const at::Tensor& values,
                 at::IntArrayRef size, bool csc, const at::Tensor& b, bool dense_first,
                 std::string_view backend, const Schedule&... schedule) {
  const KernelScope scope;
  const Compressed a("mm", crow, col, values, size, csc);
  return compute({a, b, dense_first, nullptr, 0, 1, parse_backend(backend)}, {schedule...});
}

template <typename... Schedule>
at::Tensor addmm_op(const at::Tensor& c, const at::Tensor& crow, const at::Tensor& col,
                    const at::Tensor& values, at::IntArrayRef size, bool csc, const at::Tensor& b,
                    bool dense_first, const c10::Scalar& beta, const c10::Scalar& alpha,
                    std::string_view backend, const Schedule&... schedule) {
  const KernelScope scope;
  const Compressed a("addmm", crow, col, values, size, csc);
  return compute({a, b, dense_first, &c, beta, alpha, parse_backend(backend)}, {schedule...});
}

void addmm_out_op(const std::optional<at::Tensor>& c, const at::Tensor& crow, const at::Tensor& col,
                  const at::Tensor& values, at::IntArrayRef size, bool csc, const at::Tensor& b,
                  bool dense_first, const c10::Scalar& beta, const c10::Scalar& alpha,
                  std::string_view backend, at::Tensor& out, const std::optional<at::Tensor>& schedule) {
  const at::Tensor* addend = c && c->defined() ? &*c : nullptr;
  const Compressed a(addend != nullptr ? "addmm" : "mm", crow, col, values, size, csc);
  write_in_place(out, [&] {
    compute_out({a, b, dense_first, addend, beta, alpha, parse_backend(backend)},
                schedule.value_or(at::Tensor()), out);
  });
}

at::Tensor csr_mm_op(const at::Tensor& crow, const at::Tensor& col, const at::Tensor& values,
                     const at::Tensor& b) {
  using Mm = at::Tensor(const at::Tensor&, const at::Tensor&, const at::Tensor&, c10::SymIntArrayRef, bool,
                        const at::Tensor&, bool, std::string_view);
  static const auto mm = c10::Dispatcher::singleton().findSchemaOrThrow("aten_csr::mm", "").typed<Mm>();
  // The Autograd kernel would box the arguments to find that it has nothing to do.
  const auto is_constant = [](const at::Tensor& x) {
    return !x.requires_grad() && !x._fw_grad(/*level=*/0).defined();
  };
  std::optional<at::AutoDispatchBelowAutograd> guard;
  if (is_constant(values) && is_constant(b)) guard.emplace();
  return mm.call(crow, col, values, {crow.sym_size(-1) - 1, b.sym_size(0)}, false, b, false, "auto");
}

std::tuple<at::Tensor, at::Tensor> mm_reduce_op(const at::Tensor& crow, const at::Tensor& col,
                                                const at::Tensor& values, at::IntArrayRef size,
                                                const at::Tensor& b, std::string_view reduce,
                                                bool keep_winners) {
  const KernelScope scope;
  return mm_reduce({"mm", crow, col, values, size, false}, b, parse_reduce("mm", reduce), keep_winners);
}

std::tuple<at::Tensor, at::Tensor> winners_backward_op(const at::Tensor& crow, const at::Tensor& col,
                                                       const at::Tensor& values, at::IntArrayRef size,
                                                       const at::Tensor& b, const at::Tensor& grad,
                                                       const at::Tensor& winners, std::array<bool, 2> mask) {
  const KernelScope scope;
  const Compressed a("mm", crow, col, values, size, false);
  TORCH_CHECK(a.batch.empty(), "mm: expected one matrix, not a batch of them");
  const ReduceGradients found = mm_reduce_backward(a, b, grad, Reduce::Amax, winners, {mask[0], mask[1]});
  return {mask[0] ? found.values : b.new_empty({0}), mask[1] ? found.b : b.new_empty({0})};
}

#ifdef ATEN_CSR_WITH_CUDA
using cuda::force_mm_strategy;
using cuda::mm_strategies;
#else
std::vector<std::string> mm_strategies() {
  return {};
}

void force_mm_strategy(const std::string& name) {
  TORCH_CHECK(name == "auto", "a build without CUDA has no product strategy \"", name, '"');
}
#endif

}  // namespace

// a @ b, or b @ a with `dense_first`, under matmul's rules for vectors and batches.
ATEN_CSR_OPERATOR(ProductNode, mm_op<>,
                  "mm(Tensor crow, Tensor col, Tensor values, SymInt[2] size, bool csc, Tensor b, bool "
                  "dense_first=False, str backend=\"auto\") -> Tensor")
// beta * c + alpha * mm(...), with `c` broadcast to the product's shape. `out` may be `c` itself.
ATEN_CSR_OPERATOR(ProductNode, addmm_op<>,
                  "addmm(Tensor c, Tensor crow, Tensor col, Tensor values, SymInt[2] size, bool csc, Tensor "
                  "b, bool dense_first=False, Scalar beta=1, Scalar alpha=1, str backend=\"auto\") -> Tensor")
ATEN_CSR_OPERATOR(Mutating, addmm_out_op,
                  "_addmm_out(Tensor? c, Tensor crow, Tensor col, Tensor values, SymInt[2] size, bool csc, "
                  "Tensor b, bool dense_first, Scalar beta, Scalar alpha, str backend, Tensor(a!) out, "
                  "Tensor? schedule=None) -> ()")
// These two follow a schedule for the lines that `crow` compresses. Their derivative is to run without it.
ATEN_CSR_OPERATOR(PythonRule, mm_op<at::Tensor>,
                  "_mm_scheduled(Tensor crow, Tensor col, Tensor values, SymInt[2] size, bool csc, Tensor b, "
                  "bool dense_first, str backend, Tensor schedule) -> Tensor")
ATEN_CSR_OPERATOR(
    PythonRule, addmm_op<at::Tensor>,
    "_addmm_scheduled(Tensor c, Tensor crow, Tensor col, Tensor values, SymInt[2] size, bool csc, Tensor b, "
    "bool dense_first, Scalar beta, Scalar alpha, str backend, Tensor schedule) -> Tensor")
// a @ b for CSR `a` under any reduction. For amax and amin with `keep_winners`, the second result is the
// entry that gave each element; else it is empty.
ATEN_CSR_OPERATOR(PythonRule, mm_reduce_op,
                  "_mm_reduce(Tensor crow, Tensor col, Tensor values, SymInt[2] size, Tensor b, str reduce, "
                  "bool keep_winners) -> (Tensor, Tensor)")
// The gradients of `values` and of a 2-D `b` under amax or amin, each empty unless `output_mask` asks for it.
ATEN_CSR_OPERATOR(NoDerivative, winners_backward_op,
                  "_winners_backward(Tensor crow, Tensor col, Tensor values, SymInt[2] size, Tensor b, "
                  "Tensor grad, Tensor winners, bool[2] output_mask) -> (Tensor, Tensor)")

TORCH_LIBRARY_FRAGMENT(aten_csr, m) {
  // Calls `mm` for a `b` of one or two dimensions. Python passes tensors much faster than sizes, which counts
  // in a small product.
  m.def("_csr_mm(Tensor crow, Tensor col, Tensor values, Tensor b) -> Tensor", TORCH_FN(csr_mm_op));
  // For tests, which force each CUDA kernel in turn.
  m.def("_mm_strategies() -> str[]", &mm_strategies);
  m.def("_force_mm_strategy(str name) -> ()", &force_mm_strategy);
}

}  // namespace aten_csr::ops
