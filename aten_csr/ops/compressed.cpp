#include "aten_csr/ops/compressed.h"

#include <ATen/ExpandUtils.h>
#include <ATen/native/Resize.h>
#include <c10/util/accumulate.h>

#include "aten_csr/backend.h"
#include "aten_csr/ops/checks.h"

namespace aten_csr::ops {
namespace {

// An array whose last `item_dim` dimensions belong to one matrix, as `Sparse` wants it, and its batch stride.
std::pair<at::Tensor, int64_t> flatten_batch(const at::Tensor& source, int64_t item_dim,
                                             at::IntArrayRef batch) {
  at::Tensor array = resolve_bits(source);
  if (batch.empty() && array.is_contiguous()) return {std::move(array), 0};
  const int64_t batch_dim = array.dim() - item_dim;
  const at::IntArrayRef item = array.sizes().slice(batch_dim);
  if (!array.is_contiguous() && flat_stride(item, array.strides().slice(batch_dim), 1) != 1) {
    return flatten_batch(array.contiguous(), item_dim, batch);
  }
  if (batch.empty()) return {std::move(array), 0};
  const at::DimVector strides =
      broadcast_strides(leading_sizes(array, item_dim), array.strides(), batch.size());
  if (const auto stride = flat_stride(batch, strides, 0)) return {std::move(array), *stride};
  return {array.expand(joined(batch, item)).contiguous(), c10::multiply_integers(item)};
}

}  // namespace

Compressed::Compressed(const char* op, at::Tensor crow_, at::Tensor col_, at::Tensor values_,
                       at::IntArrayRef size, bool csc, int64_t dense_dim)
    : crow(std::move(crow_)),
      col(std::move(col_)),
      values(std::move(values_)),
      csc(csc),
      dense_dim(dense_dim) {
  const char* compressed_name = csc ? "ccol_indices" : "crow_indices";
  const char* plain_name = csc ? "row_indices" : "col_indices";
  TORCH_CHECK(size.size() == 2 && size[0] >= 0 && size[1] >= 0, op,
              ": expected the size to be two non-negative numbers, but got ", size);
  rows = size[0];
  cols = size[1];
  TORCH_CHECK(dense_dim >= 0, op, ": expected a non-negative dense_dim, but got ", dense_dim);
  TORCH_CHECK(crow.dim() >= 1 && col.dim() >= 1, op, ": expected ", compressed_name, " and ", plain_name,
              " to have at least one dimension");
  common_device(op, {&crow, &col, &values});
  TORCH_CHECK(is_index_dtype(crow.scalar_type()) && col.scalar_type() == crow.scalar_type(), op,
              ": expected ", compressed_name, " and ", plain_name,
              " to be both int32 or both int64, but got ", crow.scalar_type(), " and ", col.scalar_type());
  const int64_t lines = csc ? cols : rows;
  TORCH_CHECK(crow.size(-1) - 1 == lines, op, ": expected ", compressed_name, " to have ",
              static_cast<uint64_t>(lines) + 1, " elements for ", lines, csc ? " columns" : " rows",
              ", but got ", crow.size(-1));

  at::IntArrayRef values_batch;
  if (values.defined()) {
    TORCH_CHECK(values.dim() > dense_dim, op, ": expected values to have more than dense_dim = ", dense_dim,
                " dimensions, but got shape ", values.sizes());
    TORCH_CHECK(values.size(-1 - dense_dim) == nnz(), op, ": expected ", nnz(), " values, one for each of ",
                plain_name, ", but got ", values.size(-1 - dense_dim));
    values_batch = leading_sizes(values, 1 + dense_dim);
  }
  for (const at::IntArrayRef sizes : {leading_sizes(crow, 1), leading_sizes(col, 1), values_batch}) {
    if (sizes.empty()) continue;
    TORCH_CHECK(at::are_expandable(batch, sizes), op, ": the batch sizes ", at::IntArrayRef(batch), " and ",
                sizes, " of the indices and values do not broadcast");
    batch = at::infer_size_dimvector(batch, sizes);
  }
}

Compressed Compressed::pattern() const {
  return {"pattern", crow, col, at::Tensor(), {rows, cols}, csc};
}

Compressed Compressed::to(at::ScalarType dtype) const {
  Compressed result = *this;
  if (values.scalar_type() != dtype) result.values = values.to(dtype);
  return result;
}

Compressed Compressed::transposed() const {
  Compressed result = *this;
  std::swap(result.rows, result.cols);
  result.csc = !csc;
  return result;
}

Compressed Compressed::adjoint() const {
  Compressed result = transposed();
  if (values.is_complex()) result.values = values.conj();
  return result;
}

Sparse Compressed::stored(at::IntArrayRef batch_sizes) const {
  Sparse a;
  a.batch = c10::multiply_integers(batch_sizes);
  a.rows = csc ? cols : rows;
  a.cols = csc ? rows : cols;
  a.nnz = nnz();
  a.inner = c10::multiply_integers(dense_sizes());
  std::tie(a.crow, a.crow_stride) = flatten_batch(crow, 1, batch_sizes);
  std::tie(a.col, a.col_stride) = flatten_batch(col, 1, batch_sizes);
  if (values.defined())
    std::tie(a.values, a.values_stride) = flatten_batch(values, 1 + dense_dim, batch_sizes);
  return a;
}

void check_indices(const Compressed& a) {
  const Compressed pattern = a.pattern();
  ATEN_CSR_BACKEND(a.device(), check_indices)(pattern.stored(pattern.batch));
}

void check_indices_before_write(const Compressed& a) {
  if (a.device().is_cpu()) check_indices(a);
}

void resize_output(const at::Tensor& out, at::IntArrayRef sizes, const Compressed& a) {
  if (out.sizes() == sizes) return;
  check_indices_before_write(a);
  at::native::resize_output(out, sizes);
}

}  // namespace aten_csr::ops
