#include "aten_csr/ops/frame.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/accumulate.h>

#include "aten_csr/backend.h"

#ifdef ATEN_CSR_WITH_CUDA
#include <ATen/cuda/EmptyTensor.h>
#endif

namespace aten_csr::ops {

Frame::Frame(at::IntArrayRef batch, std::optional<int64_t> rows, std::optional<int64_t> cols,
             at::IntArrayRef dense)
    : sizes(batch), batch_dim(batch.size()), has_rows(rows.has_value()), has_cols(cols.has_value()) {
  if (rows) sizes.push_back(*rows);
  if (cols) sizes.push_back(*cols);
  sizes.append(dense.begin(), dense.end());
}

std::optional<Dense> Frame::view(const at::Tensor& tensor) const {
  if (tensor.is_conj() || tensor.is_neg()) return std::nullopt;
  const at::DimVector strides = broadcast_strides(tensor.sizes(), tensor.strides(), sizes.size());

  // From the innermost group of dimensions outwards. A group of one element gets the contiguous stride.
  size_t end = sizes.size();
  int64_t packed = 1;
  const bool is_empty = c10::multiply_integers(sizes) == 0;  // Then no stride is ever used.
  const auto flatten = [&](size_t dims, int64_t& size, int64_t& stride) {
    end -= dims;
    const at::IntArrayRef extents(sizes.data() + end, dims);
    const auto flat = flat_stride(extents, {strides.data() + end, dims}, packed);
    size = c10::multiply_integers(extents);
    stride = flat.value_or(0);
    packed *= size;
    return flat.has_value() || is_empty;
  };
  Dense dense{tensor};
  const bool flat = flatten(end - batch_dim - has_rows - has_cols, dense.inner, dense.inner_stride) &&
                    flatten(has_cols, dense.cols, dense.col_stride) &&
                    flatten(has_rows, dense.rows, dense.row_stride) &&
                    flatten(batch_dim, dense.batch, dense.batch_stride);
  if (!flat) return std::nullopt;
  return dense;
}

Dense Frame::read(const at::Tensor& tensor) const {
  const at::Tensor plain = resolve_bits(tensor);
  if (auto dense = view(plain)) return *std::move(dense);
  return view(plain.expand(sizes).contiguous()).value();
}

Dense Frame::allocate(at::ScalarType dtype, c10::Device device) const {
  const int64_t *matrix = sizes.begin() + batch_dim, *dense = matrix + has_rows + has_cols;
  return Dense::contiguous(ops::allocate(sizes, dtype, device), c10::multiply_integers(sizes.begin(), matrix),
                           has_rows ? matrix[0] : 1, has_cols ? dense[-1] : 1,
                           c10::multiply_integers(dense, sizes.end()));
}

at::Tensor allocate(at::IntArrayRef sizes, at::ScalarType dtype, c10::Device device) {
#ifdef ATEN_CSR_WITH_CUDA
  if (device.is_cuda()) return at::detail::empty_cuda(sizes, dtype, device, std::nullopt);
#endif
  if (!device.is_cpu()) refuse_device(device);
  return at::detail::empty_cpu(sizes, dtype);
}

at::Tensor resolve_bits(const at::Tensor& tensor) {
  return tensor.is_conj() || tensor.is_neg() ? tensor.resolve_conj().resolve_neg() : tensor;
}

at::DimVector broadcast_strides(at::IntArrayRef sizes, at::IntArrayRef strides, size_t rank) {
  at::DimVector result(rank - sizes.size(), 0);
  for (size_t dim = 0; dim < sizes.size(); ++dim) result.push_back(sizes[dim] == 1 ? 0 : strides[dim]);
  return result;
}

std::optional<int64_t> flat_stride(at::IntArrayRef sizes, at::IntArrayRef strides, int64_t idle) {
  if (c10::multiply_integers(sizes) <= 1) return idle;
  int64_t stride = 0, count = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (sizes[dim] == 1) continue;
    if (count == 1) stride = strides[dim];
    if (strides[dim] != stride * count) return std::nullopt;
    count *= sizes[dim];
  }
  return stride;
}

}  // namespace aten_csr::ops
