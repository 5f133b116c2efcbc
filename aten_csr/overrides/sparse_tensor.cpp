#include "aten_csr/overrides/sparse_tensor.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/alias.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/graph_task.h>

namespace aten_csr::overrides {
namespace {

// Autograd asks whether a leaf's gradient is contiguous, unless it is CSR or COO, and PyTorch's CSC tensors
// raise at that. A passing gradient says no, so that autograd stores a clone (see `clone_gradient`). The
// stored one says yes, as does a sum under create_graph, since a no there leads on to a question about
// strides.
template <bool is_stored>
struct CscGradientImpl final : at::SparseCsrTensorImpl {
  using SparseCsrTensorImpl::SparseCsrTensorImpl;

  c10::SymBool sym_is_contiguous_custom(at::MemoryFormat) const override {
    return is_stored || at::GradMode::is_enabled();
  }
};

template <typename Impl>
at::Tensor make_sparse_tensor(const ops::Compressed& a) {
  const auto key = a.device().is_cuda() ? c10::DispatchKey::SparseCsrCUDA : c10::DispatchKey::SparseCsrCPU;
  auto impl = c10::make_intrusive<Impl>(c10::DispatchKeySet(key), a.device(),
                                        a.csc ? at::kSparseCsc : at::kSparseCsr, a.values.dtype());
  // Aliases, because PyTorch resizes a sparse tensor's arrays in place.
  const ops::Frame frame = a.frame();
  impl->set_member_tensors(at::alias(a.crow), at::alias(a.col), at::alias(a.values),
                           at::IntArrayRef(frame.sizes));
  return at::Tensor(std::move(impl));
}

// torch.empty leaves crow uninitialised, and PyTorch's kernels never read it where there are no entries. Its
// contents cannot tell it from a malformed one, so this goes by origin: an int64 array that no Python
// code has handed in.
bool may_be_uninitialised(const at::Tensor& crow) {
  return crow.scalar_type() == at::kLong && crow.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() == nullptr;
}

}  // namespace

bool is_plain(const at::Tensor& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet wrappers(
      {DispatchKey::Python, DispatchKey::Functionalize, DispatchKey::Batched, DispatchKey::FuncTorchBatched,
       DispatchKey::FuncTorchGradWrapper, DispatchKey::ZeroTensor, DispatchKey::NestedTensor});
  return !tensor.key_set().has_any(wrappers) && (tensor.is_cpu() || tensor.is_cuda()) && !tensor.is_meta();
}

bool is_in_backward_pass() {
  return torch::autograd::get_current_graph_task_id() != -1;
}

ops::Compressed arrays_of(const char* op, const at::Tensor& sparse) {
  const auto& impl = *static_cast<const at::SparseCsrTensorImpl*>(sparse.unsafeGetTensorImpl());
  const at::IntArrayRef sizes = sparse.sizes();
  const int64_t batch_dim = impl.batch_dim(), dense_dim = impl.dense_dim();
  const auto check_fit = [&](bool fits) {
    TORCH_CHECK(fits, op, ": indices of shapes ", impl.compressed_indices().sizes(), " and ",
                impl.plain_indices().sizes(), " and values of shape ", impl.values().sizes(),
                " do not make a sparse tensor of shape ", sizes);
  };
  check_fit(batch_dim >= 0 && dense_dim >= 0 && batch_dim + 2 + dense_dim == sparse.dim());
  ops::Compressed a(op, impl.compressed_indices(), impl.plain_indices(), impl.values(),
                    sizes.slice(batch_dim, 2), sparse.layout() == at::kSparseCsc, dense_dim);
  const at::IntArrayRef batch = sizes.slice(0, batch_dim);
  check_fit(ops::leading_sizes(a.crow, 1) == batch && ops::leading_sizes(a.col, 1) == batch &&
            ops::leading_sizes(a.values, 1 + dense_dim) == batch &&
            a.dense_sizes() == sizes.slice(batch_dim + 2));
  if (a.nnz() == 0 && may_be_uninitialised(a.crow)) a.crow = at::zeros_like(a.crow);
  return a;
}

at::Tensor sparse_tensor(const ops::Compressed& a) {
  if (a.csc && is_in_backward_pass()) return make_sparse_tensor<CscGradientImpl<false>>(a);
  return make_sparse_tensor<at::SparseCsrTensorImpl>(a);
}

at::Tensor stored_gradient(const ops::Compressed& a) {
  ops::Compressed copy = a;
  for (at::Tensor* array : {&copy.crow, &copy.col, &copy.values})
    *array = array->clone(at::MemoryFormat::Contiguous);
  return make_sparse_tensor<CscGradientImpl<true>>(copy);
}

at::Tensor with_shared_pattern(const ops::Compressed& a, const at::Tensor& values) {
  ops::Compressed result = a;
  result.values = values;
  return sparse_tensor(result);
}

at::Tensor with_copied_pattern(const ops::Compressed& a, const at::Tensor& values) {
  ops::Compressed result = a;
  result.values = values;
  result.batch = at::DimVector(ops::leading_sizes(values, 1 + a.dense_dim));
  for (at::Tensor* indices : {&result.crow, &result.col}) {
    const at::DimVector sizes = ops::joined(result.batch, indices->size(-1));
    *indices = ops::allocate(sizes, indices->scalar_type(), a.device()).copy_(*indices);
  }
  return sparse_tensor(result);
}

}  // namespace aten_csr::overrides
