// The sparse operand of every operation.
#pragma once

#include <ATen/core/DimVector.h>
#include <ATen/core/Tensor.h>

#include "aten_csr/operands.h"
#include "aten_csr/ops/frame.h"

namespace aten_csr::ops {

// A CSR or CSC matrix, or a batch of them, as the schemas describe it. The constructor checks all that the
// host can see: sizes, dtypes and devices.
struct Compressed {
  at::Tensor crow, col;
  at::Tensor values;  // Undefined for a bare pattern.
  int64_t rows, cols;
  bool csc;
  int64_t dense_dim;
  at::DimVector batch;  // Broadcast over the three arrays.

  Compressed(const char* op, at::Tensor crow, at::Tensor col, at::Tensor values, at::IntArrayRef size,
             bool csc, int64_t dense_dim = 0);

  int64_t nnz() const { return col.size(-1); }
  c10::Device device() const { return crow.device(); }
  at::ScalarType dtype() const { return values.scalar_type(); }
  at::IntArrayRef dense_sizes() const {
    return values.defined() ? values.sizes().slice(values.dim() - dense_dim) : at::IntArrayRef();
  }
  Frame frame() const { return {batch, rows, cols, dense_sizes()}; }

  Compressed pattern() const;
  Compressed to(at::ScalarType dtype) const;
  Compressed transposed() const;  // The same arrays, read as the other layout.
  Compressed adjoint() const;

  // The CSR matrix that the arrays spell, which for CSC is the transpose, broadcast to `batch_sizes`.
  Sparse stored(at::IntArrayRef batch_sizes) const;

  // A dense operand of this matrix's shape, turned to match `stored`.
  Dense as_stored(const Dense& dense) const { return csc ? dense.transposed() : dense; }
};

// Raises on the CPU and asserts on CUDA if an index is malformed.
void check_indices(const Compressed& a);

// Call before a write that is not a back end's own: on the CPU, a bad index must leave the target untouched.
void check_indices_before_write(const Compressed& a);

// Resizes `out` as ATen's out= does, for an operation on `a`.
void resize_output(const at::Tensor& out, at::IntArrayRef sizes, const Compressed& a);

}  // namespace aten_csr::ops
