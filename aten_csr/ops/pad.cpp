#include <ATen/ScalarOps.h>

#include <algorithm>

#include "aten_csr/layout_backend.h"
#include "aten_csr/ops/checks.h"
#include "aten_csr/ops/frame.h"
#include "aten_csr/ops/registration.h"

namespace aten_csr::ops {
namespace {

at::Tensor fill_element(const c10::Scalar& padding_value, at::ScalarType dtype) {
  return at::detail::scalar_tensor_static(padding_value, dtype, at::kCPU);
}

void check_like_first(const at::Tensor& sequence, size_t i, const at::Tensor& first) {
  common_device("pad", {&first, &sequence});
  TORCH_CHECK(sequence.scalar_type() == first.scalar_type(), "pad: expected one dtype, but sequence 0 is ",
              first.scalar_type(), " and sequence ", i, " is ", sequence.scalar_type());
  TORCH_CHECK(sequence.dim() == first.dim() && sequence.sizes().slice(1) == first.sizes().slice(1),
              "pad: sizes must match except for the length, but sequence 0 is ", first.sizes(),
              " and sequence ", i, " is ", sequence.sizes());
}

// Thousands of short sequences are usual, so the loop makes no operator call for a contiguous one.
at::Tensor pad_op(at::TensorList sequences, const c10::Scalar& padding_value, int64_t round_to) {
  const KernelScope scope;
  TORCH_CHECK(!sequences.empty(), "pad: expected at least one sequence");
  TORCH_CHECK(round_to > 0, "pad: round_to must be positive, but got ", round_to);
  const at::Tensor& first = sequences[0];
  TORCH_CHECK(first.dim() > 0, "pad: a sequence must have at least one dimension, its length");

  std::vector<Bytes> table(sequences.size());
  std::vector<at::Tensor> copies;
  int64_t longest = 0;
  for (size_t i = 0; i < sequences.size(); ++i) {
    check_like_first(sequences[i], i, first);
    const at::Tensor& sequence =
        sequences[i].is_contiguous() ? sequences[i] : copies.emplace_back(sequences[i].contiguous());
    table[i] = {sequence.const_data_ptr(), sequence.numel() * first.element_size()};
    longest = std::max(longest, sequence.sizes()[0]);
  }

  const int64_t count = sequences.size(), length = longest + (round_to - longest % round_to) % round_to;
  const at::Tensor fill = fill_element(padding_value, first.scalar_type());
  at::Tensor padded =
      allocate(joined({count, length}, first.sizes().slice(1)), first.scalar_type(), first.device());
  if (padded.numel() > 0) ATEN_CSR_BACKEND(first.device(), pad)(table, fill, padded);
  return padded;
}

c10::Device check_offsets(const char* op, const at::Tensor& offsets, const at::Tensor& data) {
  TORCH_CHECK(offsets.dim() == 1 && offsets.numel() > 0 && is_index_dtype(offsets.scalar_type()), op,
              ": expected offsets to be an int32 or int64 tensor of shape [B + 1], but got ",
              offsets.scalar_type(), " of shape ", offsets.sizes());
  return common_device(op, {&data, &offsets});
}

at::Tensor pad_rows_op(const at::Tensor& values, const at::Tensor& offsets, int64_t length,
                       const c10::Scalar& padding_value) {
  const KernelScope scope;
  const c10::Device device = check_offsets("pad_rows", offsets, values);
  TORCH_CHECK(values.dim() > 0, "pad_rows: values must have at least one dimension");
  TORCH_CHECK(length >= 0, "pad_rows: length must not be negative, but got ", length);
  const at::Tensor fill = fill_element(padding_value, values.scalar_type());
  at::Tensor padded =
      allocate(joined({offsets.numel() - 1, length}, values.sizes().slice(1)), values.scalar_type(), device);
  ATEN_CSR_BACKEND(device, copy_ragged)(values.contiguous(), offsets.contiguous(), fill, padded);
  return padded;
}

at::Tensor unpad_rows_op(const at::Tensor& padded, const at::Tensor& offsets, int64_t total) {
  const KernelScope scope;
  const c10::Device device = check_offsets("unpad_rows", offsets, padded);
  TORCH_CHECK(padded.dim() >= 2 && padded.size(0) == offsets.numel() - 1, "unpad_rows: ", offsets.numel(),
              " offsets need padded [", offsets.numel() - 1, ", L, ...], but got ", padded.sizes());
  TORCH_CHECK(total >= 0 && total <= padded.size(0) * padded.size(1), "unpad_rows: a total of ", total,
              " does not fit padded of shape ", padded.sizes());
  at::Tensor values = allocate(joined(total, padded.sizes().slice(2)), padded.scalar_type(), device);
  ATEN_CSR_BACKEND(device, copy_ragged)(values, offsets.contiguous(), at::Tensor(), padded.contiguous());
  return values;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(aten_csr, m) {
  m.def("_pad(Tensor[] sequences, Scalar padding_value, int round_to) -> Tensor");
  m.def("_pad_rows(Tensor values, Tensor offsets, SymInt length, Scalar padding_value) -> Tensor");
  m.def("_unpad_rows(Tensor padded, Tensor offsets, SymInt total) -> Tensor");
}

ATEN_CSR_KERNEL("_pad", pad_op)
ATEN_CSR_KERNEL("_pad_rows", pad_rows_op)
ATEN_CSR_KERNEL("_unpad_rows", unpad_rows_op)

}  // namespace aten_csr::ops
