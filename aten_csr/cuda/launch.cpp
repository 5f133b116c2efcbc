#include "aten_csr/cuda/launch.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>

#include "aten_csr/backend/gpus.h"
#include "aten_csr/kernels/check_indices.h"
#include "aten_csr/kernels/copy.h"

namespace aten_csr::cuda {
namespace {

// The kernels' structs hold non-const pointers even for inputs, which must not materialise a lazy clone.
void* address_of(const at::Tensor& tensor) {
  return tensor.defined() ? const_cast<void*>(tensor.const_data_ptr()) : nullptr;
}

}  // namespace

Launch::Launch(const at::Tensor& on) : guard_(on.device()) {
  const c10::DeviceIndex device = on.device().index();
  TORCH_CHECK(missing_kernels(device).empty(), missing_kernels(device));
  const cudaDeviceProp* properties = at::cuda::getDeviceProperties(device);
  queue_ = {c10::cuda::getCurrentCUDAStream(device).stream(), device, properties->multiProcessorCount,
            properties->l2CacheSize};
}

c10::DataPtr Launch::workspace(size_t bytes) const {
  return bytes == 0 ? c10::DataPtr() : c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
}

at::Tensor Launch::empty(at::IntArrayRef sizes, at::ScalarType dtype) const {
  return at::detail::empty_cuda(sizes, dtype, guard_.current_device(), std::nullopt);
}

void Launch::check() const {
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

kernels::Dtype dtype_of(const at::Tensor& tensor) {
  using kernels::Dtype;
  switch (tensor.scalar_type()) {
    case at::kBool:
      return Dtype::Bool;
    case at::kByte:
    case at::kChar:
      return Dtype::Int8;
    case at::kShort:
    case at::kUInt16:
      return Dtype::Int16;
    case at::kInt:
    case at::kUInt32:
      return Dtype::Int32;
    case at::kLong:
    case at::kUInt64:
      return Dtype::Int64;
    case at::kHalf:
      return Dtype::Half;
    case at::kBFloat16:
      return Dtype::BFloat16;
    case at::kFloat:
      return Dtype::Float;
    case at::kDouble:
      return Dtype::Double;
    case at::kComplexHalf:
      return Dtype::ComplexHalf;
    case at::kComplexFloat:
      return Dtype::ComplexFloat;
    case at::kComplexDouble:
      return Dtype::ComplexDouble;
    case at::kFloat8_e4m3fn:
      return Dtype::E4M3;
    case at::kFloat8_e5m2:
      return Dtype::E5M2;
    case at::kFloat8_e4m3fnuz:
      return Dtype::E4M3Fnuz;
    case at::kFloat8_e5m2fnuz:
      return Dtype::E5M2Fnuz;
    default:
      C10_THROW_ERROR(NotImplementedError,
                      c10::str("torch_csr has no CUDA kernels for ", tensor.scalar_type()));
  }
}

kernels::IndexArray index_array(const at::Tensor& indices) {
  return {address_of(indices), !indices.defined() || indices.scalar_type() == at::kLong};
}

kernels::IndexArray mutable_index_array(const at::Tensor& indices) {
  kernels::IndexArray array = index_array(indices);
  if (indices.defined()) array.data = indices.mutable_data_ptr();
  return array;
}

kernels::Csr csr_of(const Sparse& a) {
  return {
      index_array(a.crow), index_array(a.col), address_of(a.values), a.batch, a.rows, a.cols, a.nnz, a.inner,
      a.crow_stride,       a.col_stride,       a.values_stride};
}

kernels::Strided strided_of(const Dense& x) {
  // The stride of a dimension of size 1 is arbitrary, and must not rule out packed access.
  return {address_of(x.data), x.batch == 1 ? 0 : x.batch_stride, x.rows == 1 ? 0 : x.row_stride,
          x.cols == 1 ? 1 : x.col_stride, x.inner_stride};
}

kernels::Strided mutable_strided_of(const Dense& out) {
  kernels::Strided view = strided_of(out);
  view.data = out.data.mutable_data_ptr();
  return view;
}

kernels::Number number_of(const c10::Scalar& scalar) {
  const auto value = scalar.toComplexDouble();
  if (!scalar.isIntegral(/*includeBool=*/true)) {
    const bool fits = std::abs(value.real()) < 0x1p63;
    return {value.real(), value.imag(), fits ? static_cast<int64_t>(value.real()) : 0};
  }
  return {value.real(), 0, value.real() < 0 ? scalar.toLong() : static_cast<int64_t>(scalar.toUInt64())};
}

kernels::Reduction reduction_of(Reduce reduce) {
  using kernels::Reduction;
  if (reduce == Reduce::Sum) return Reduction::Sum;
  if (reduce == Reduce::Mean) return Reduction::Mean;
  return reduce == Reduce::Amax ? Reduction::Amax : Reduction::Amin;
}

Dense repack(const Dense& x, const Launch& launch) {
  const int64_t matrices = x.batch_stride == 0 ? 1 : x.batch;
  Dense copy = Dense::contiguous(launch.empty({matrices, x.rows, x.cols}, x.data.scalar_type()), x.batch,
                                 x.rows, x.cols);
  if (matrices == 1) copy.batch_stride = 0;
  kernels::repack(strided_of(x), matrices, x.rows, x.cols, x.data.element_size(), mutable_strided_of(copy),
                  launch.queue());
  launch.check();
  return copy;
}

void check_indices(const Sparse& a) {
  if (a.batch == 0) return;
  const Launch launch(a.crow);
  kernels::check_indices(csr_of(a), launch.queue());
  launch.check();
}

}  // namespace aten_csr::cuda
