#include "aten_csr/kernels/pad.h"

#include <algorithm>
#include <cstring>

#include "aten_csr/backend/pad.h"
#include "aten_csr/cuda/launch.h"
#include "aten_csr/cuda/staging.h"

namespace aten_csr::cuda {
namespace {

// `spread` is the bitwise or of the sequences' addresses and sizes, whose lowest set bit is their common
// alignment. `padded` is an output if `fill` is defined.
kernels::Padded padded_of(const at::Tensor& padded, const at::Tensor& fill, uintptr_t spread) {
  kernels::Padded result{};
  result.data = fill.defined() ? padded.mutable_data_ptr() : const_cast<void*>(padded.const_data_ptr());
  result.rows = padded.size(0);
  result.row_bytes = result.rows > 0 ? padded.nbytes() / result.rows : 0;
  spread |= reinterpret_cast<uintptr_t>(result.data) | result.row_bytes | kernels::kPackBytes;
  result.unit_bytes = static_cast<int>(spread & -spread);
  const int element_bytes = padded.element_size();
  TORCH_CHECK(result.unit_bytes >= element_bytes, "pad: a tensor is not aligned to its element size");
  for (int at = 0; fill.defined() && at < kernels::kPackBytes; at += element_bytes) {
    std::memcpy(result.fill + at, fill.const_data_ptr(), element_bytes);
  }
  return result;
}

}  // namespace

void pad(c10::ArrayRef<Bytes> sequences, const at::Tensor& fill, const at::Tensor& padded) {
  const Launch launch(padded);
  uintptr_t spread = 0;
  for (const auto& [data, size] : sequences)
    spread |= size > 0 ? reinterpret_cast<uintptr_t>(data) | size : 0;
  const kernels::Padded target = padded_of(padded, fill, spread);
  const auto write_table = [&](kernels::Sequence* table) {
    for (const auto& [data, size] : sequences) *table++ = {data, size};
  };

  if (target.rows <= kernels::kSequencesPerLaunch || is_capturing()) {
    std::vector<kernels::Sequence> table(target.rows);
    write_table(table.data());
    kernels::pad_from_host_table(table.data(), target, launch.queue());
  } else {
    const at::Tensor staged = staging_buffer(target.rows * sizeof(kernels::Sequence));
    write_table(static_cast<kernels::Sequence*>(staged.mutable_data_ptr()));
    const at::Tensor table = upload(staged, padded.device());
    kernels::pad_from_device_table(static_cast<const kernels::Sequence*>(table.const_data_ptr()), target,
                                   launch.queue());
  }
  launch.check();
}

void copy_ragged(const at::Tensor& values, const at::Tensor& offsets, const at::Tensor& fill,
                 const at::Tensor& padded) {
  const Launch launch(padded);
  const int64_t step_bytes = padded.numel() > 0 ? padded.nbytes() / (padded.size(0) * padded.size(1)) : 0;
  void* data = fill.defined() ? const_cast<void*>(values.const_data_ptr()) : values.mutable_data_ptr();
  const kernels::Ragged ragged{data, index_array(offsets), values.size(0), padded.size(1), step_bytes};
  const kernels::Padded rows =
      padded_of(padded, fill, reinterpret_cast<uintptr_t>(ragged.values) | step_bytes);
  (fill.defined() ? kernels::pad_rows : kernels::unpad_rows)(ragged, rows, launch.queue());
  launch.check();
}

}  // namespace aten_csr::cuda
