// What every CUDA operation does around its kernels: the device guard, arguments and workspace.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/cuda/CUDAGuard.h>

#include "aten_csr/backend.h"
#include "aten_csr/kernels/types.h"

namespace aten_csr::cuda {

// Makes a tensor's device current for as long as it lives.
class Launch {
 public:
  explicit Launch(const at::Tensor& on);

  const kernels::Queue& queue() const { return queue_; }

  // From PyTorch's allocator, which reuses it in stream order: it may be freed as soon as it is launched on.
  c10::DataPtr workspace(size_t bytes) const;

  at::Tensor empty(at::IntArrayRef sizes, at::ScalarType dtype) const;

  // Raises if a launch failed.
  void check() const;

 private:
  c10::cuda::CUDAGuard guard_;
  kernels::Queue queue_;
};

kernels::Dtype dtype_of(const at::Tensor& tensor);
kernels::IndexArray index_array(const at::Tensor& indices);
kernels::Csr csr_of(const Sparse& a);
kernels::Strided strided_of(const Dense& x);
kernels::Number number_of(const c10::Scalar& scalar);
kernels::Reduction reduction_of(Reduce reduce);

// A copy of `x`, whose inner size is 1, with contiguous rows. A shared matrix stays shared.
Dense repack(const Dense& x, const Launch& launch);

// A matrix without rows or columns gives a kernel nothing to read, but its indices can still be malformed.
inline bool has_no_positions(const Sparse& a) {
  return a.batch == 0 || a.rows == 0 || a.cols == 0 || a.inner == 0;
}

}  // namespace aten_csr::cuda
