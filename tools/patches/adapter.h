// From ATen's tensors to the operands of the CSR kernels.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/core/op_registration/adaption.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros_like.h>
#include <c10/util/accumulate.h>

#include "aten_csr/backend.h"

namespace aten_csr::adapter {

inline bool is_csr_or_csc(const at::Tensor& t) {
  return t.layout() == at::kSparseCsr || t.layout() == at::kSparseCsc;
}

inline void check_same_device(const char* op,
                              std::initializer_list<std::pair<const char*, const at::Tensor&>> arguments) {
  std::optional<at::Device> device;
  for (const auto& [name, tensor] : arguments) {
    c10::impl::check_and_update_common_device(device, tensor, op, name);
  }
}

inline at::Tensor plain(const at::Tensor& t, at::ScalarType dtype) {
  return (t.scalar_type() == dtype ? t : t.to(dtype)).resolve_conj().resolve_neg();
}

// A CSC tensor gives the CSR form of its transpose.
inline Sparse sparse_operand(const at::Tensor& a, at::ScalarType dtype) {
  const auto* parts = at::sparse_csr::get_sparse_csr_impl(a);
  const int64_t batch_dims = parts->batch_dim();
  // The constructors check nothing unless asked to.
  TORCH_CHECK(batch_dims >= 0 && batch_dims + 2 <= a.dim() && parts->plain_indices().dim() == batch_dims + 1,
              "The indices of a sparse tensor do not fit its size ", a.sizes());
  Sparse s{parts->compressed_indices().contiguous(), parts->plain_indices().contiguous(),
           plain(parts->values(), dtype).contiguous()};
  const bool csc = a.layout() == at::kSparseCsc;
  s.batch = c10::multiply_integers(a.sizes().slice(0, batch_dims));
  s.rows = a.size(batch_dims + csc);
  s.cols = a.size(batch_dims + !csc);
  s.nnz = s.col.size(-1);
  s.inner = c10::multiply_integers(a.sizes().slice(batch_dims + 2));
  s.crow_stride = s.rows + 1;
  s.col_stride = s.nnz;
  s.values_stride = s.nnz * s.inner;
  TORCH_CHECK(s.crow.numel() == s.batch * s.crow_stride && s.col.numel() == s.batch * s.col_stride &&
                  s.values.numel() == s.batch * s.values_stride,
              "The indices and values of a sparse tensor do not fit its size ", a.sizes());
  const at::ScalarType index = s.col.scalar_type();
  TORCH_CHECK(s.crow.scalar_type() == index && (index == at::kInt || index == at::kLong),
              "The indices of a sparse tensor must be all int32 or all int64");
  // at::empty leaves the compressed indices uninitialised, and the kernels would take them for malformed.
  if (s.nnz == 0) s.crow = at::zeros_like(s.crow);
  return s;
}

inline Dense matrix_operand(const at::Tensor& x) {
  return {x, 1, x.size(0), x.size(1), 1, 0, x.stride(0), x.stride(1), 1};
}

// `x`, which has the size of `a`, oriented as `s = sparse_operand(a)` is. A matrix keeps its strides.
inline Dense dense_operand(const at::Tensor& x, const at::Tensor& a, const Sparse& s) {
  const bool csc = a.layout() == at::kSparseCsc;
  const Dense d = x.dim() == 2 ? matrix_operand(x)
                               : Dense::contiguous(x.contiguous(), s.batch, csc ? s.cols : s.rows,
                                                   csc ? s.rows : s.cols, s.inner);
  return csc ? d.transposed() : d;
}

// Calls `write` on `out`, or on a temporary where a kernel cannot write `out` as it is. Of the tensors that
// the kernel reads, only `addend` may share memory with what it writes, and only as the same view.
template <typename Write>
at::Tensor& write_to(at::Tensor& out, at::ScalarType dtype, const at::Tensor& addend, at::TensorList inputs,
                     const Write& write) {
  at::assert_no_internal_overlap(out);
  at::assert_no_partial_overlap(out, addend);
  bool direct = out.scalar_type() == dtype && !out.is_conj() && !out.is_neg() &&
                (out.dim() == 2 || out.is_contiguous()) && (out.is_same(addend) || !out.is_alias_of(addend));
  for (const at::Tensor& input : inputs) direct = direct && !out.is_alias_of(input);
  if (direct) {
    write(out);
  } else {
    const at::Tensor temporary = at::empty(out.sizes(), out.options().dtype(dtype));
    write(temporary);
    out.copy_(temporary);
  }
  return out;
}

}  // namespace aten_csr::adapter
