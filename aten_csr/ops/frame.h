// From tensors of any shape to the `Dense` views of the back ends, without ATen's view operators.
#pragma once

#include <ATen/core/DimVector.h>
#include <ATen/core/Tensor.h>

#include <optional>

#include "aten_csr/operands.h"

namespace aten_csr::ops {

// The shape [*batch, rows, cols, *dense] that an operand is broadcast to, and which of its dimensions are
// which. A vector in a product lacks its rows or its columns.
struct Frame {
  at::DimVector sizes;
  int64_t batch_dim = 0;
  bool has_rows = true, has_cols = true;

  Frame(at::IntArrayRef batch, std::optional<int64_t> rows, std::optional<int64_t> cols,
        at::IntArrayRef dense = {});

  at::IntArrayRef batch() const { return at::IntArrayRef(sizes.data(), batch_dim); }

  // `tensor` broadcast to this frame, unless that takes a copy: it has a conjugate or negative bit, or no one
  // stride steps through its batch dimensions or its dense dimensions.
  std::optional<Dense> view(const at::Tensor& tensor) const;

  // As `view`, but copies where it must.
  Dense read(const at::Tensor& tensor) const;

  Dense allocate(at::ScalarType dtype, c10::Device device) const;
};

// A contiguous tensor, without the cost of dispatch.
at::Tensor allocate(at::IntArrayRef sizes, at::ScalarType dtype, c10::Device device);

// `tensor` itself unless it has a conjugate or negative bit.
at::Tensor resolve_bits(const at::Tensor& tensor);

// The strides of a tensor with `sizes` and `strides`, once broadcast to `rank` dimensions.
at::DimVector broadcast_strides(at::IntArrayRef sizes, at::IntArrayRef strides, size_t rank);

// The stride of these dimensions flattened into one, if they can be without a copy. Any stride suits fewer
// than two elements, and they get `idle`.
std::optional<int64_t> flat_stride(at::IntArrayRef sizes, at::IntArrayRef strides, int64_t idle);

// All of a tensor's sizes but the last `trailing`.
inline at::IntArrayRef leading_sizes(const at::Tensor& tensor, int64_t trailing) {
  return at::IntArrayRef(tensor.sizes().data(), std::max<int64_t>(tensor.dim() - trailing, 0));
}

inline at::DimVector joined(at::IntArrayRef front, at::IntArrayRef back) {
  at::DimVector sizes(front);
  sizes.append(back.begin(), back.end());
  return sizes;
}

}  // namespace aten_csr::ops
