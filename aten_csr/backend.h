// What `cpu` and `cuda` each implement, declared once.
//
// `ops` has checked sizes, dtypes, devices and overlap: all operands share one device and one value dtype,
// their batch counts agree, and no output overlaps an input unless a function allows it. Any size may be 0.
// A back end checks index contents, sets the device guard and allocates its workspace.
#pragma once

#include <c10/core/Scalar.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "aten_csr/operands.h"

namespace aten_csr {

// Whether the caller could see an output that a bad index left half written. The CPU checks all indices
// before it writes to a `Visible` one, and may check as it goes for a `Fresh` one.
enum class Output { Fresh, Visible };

enum class Reduce { Sum, Mean, Amax, Amin };

enum class MmBackend { Auto, Native, Cusparse };

// out = alpha * reduce(a, b) + beta * c. Only `Sum` comes with `transposed`, `c` or an alpha other than 1.
struct MmOptions {
  bool transposed = false;  // Multiply by the transpose of `a`.
  Reduce reduce = Reduce::Sum;
  c10::Scalar alpha = 1, beta = 0;
  std::optional<Dense> c;  // Absent when beta is 0. May be the same view as `out`.
  // For Amax and Amin, if defined: contiguous [batch, rows, N] in the index dtype. It receives the entry that
  // won (the first of equals, the last NaN), or `nnz` where none did. An empty row gives 0.
  at::Tensor winners;
  MmBackend backend = MmBackend::Auto;
};

using ThreeTensors = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

namespace signature {

// Raises on the CPU and asserts on CUDA if `crow` does not rise from 0 to nnz or a column is out of range.
using CheckIndices = void(const Sparse& a);

// Every dtype. Writes all of `out`. `rows` is undefined, or a contiguous int32 or int64 list of the rows to
// take, negative ones counted from the end; with it, `out` is contiguous.
using ToDense = void(const Sparse& a, const at::Tensor& rows, const Dense& out, Output output);

// Every dtype. Returns contiguous crow [batch, rows + 1], col [batch, nnz] and values [batch, nnz, inner],
// without the batch dimension if `batched` is false and without the last if `hybrid` is false.
// Raises if the matrices differ in their entry counts, or the index dtype is too narrow.
using FromDense = ThreeTensors(const Dense& x, at::ScalarType index_dtype, bool batched, bool hybrid);

// out = beta * x + alpha * a, where beta or alpha is 1. Every dtype that dense `add` takes.
// `x` may be the same view as `out`; with beta = 1, only stored entries are then touched.
using Add = void(const Dense& x, const c10::Scalar& beta, const Sparse& a, const c10::Scalar& alpha,
                 const Dense& out, Output output);

// Every dtype. Copies `x` at the stored positions into contiguous `out` [batch, nnz, inner].
using Gather = void(const Sparse& pattern, const Dense& x, const at::Tensor& out);

// inner is 1. Integers, half, bfloat16, float, double, complex float and complex double; Mean takes no
// integers, Amax and Amin no integers or complex numbers.
using Mm = void(const Sparse& a, const Dense& b, const MmOptions& options, const Dense& out, Output output);

// out = alpha * (x @ y) at the stored positions + beta * values, into a fresh contiguous [batch, nnz].
// With beta = 0 the values are not read and may be undefined. The dtypes of `Mm`.
using SampledMm = void(const Sparse& a, const Dense& x, const Dense& y, const c10::Scalar& alpha,
                       const c10::Scalar& beta, const at::Tensor& out);

// Stable. Returns crow [patterns, cols + 1], col [patterns, nnz] and, for each new entry, its old position
// within its matrix [patterns, nnz]; all contiguous and in the index dtype, which can number the rows.
using Transpose = ThreeTensors(const Sparse& pattern);

}  // namespace signature

namespace cpu {
signature::CheckIndices check_indices;
signature::ToDense to_dense;
signature::FromDense from_dense;
signature::Add add;
signature::Gather gather;
signature::Mm mm;
signature::SampledMm sampled_mm;
signature::Transpose transpose;
}  // namespace cpu

namespace cuda {
signature::CheckIndices check_indices;
signature::ToDense to_dense;
signature::FromDense from_dense;
signature::Add add;
signature::Gather gather;
signature::Mm mm;
signature::SampledMm sampled_mm;
signature::Transpose transpose;

// The CSR form of a COO matrix, from contiguous [nnz] arrays, without a sync. Duplicates stay apart.
Sparse compress_coo(const at::Tensor& row, const at::Tensor& col, const at::Tensor& values, int64_t rows,
                    int64_t cols, bool sorted_by_row);

// For tests: the product kernels by name, and a process-wide choice among them. "auto" undoes it.
std::vector<std::string> mm_strategies();
void force_mm_strategy(const std::string& name);
}  // namespace cuda

[[noreturn]] inline void refuse_device(c10::Device device) {
  TORCH_CHECK(!device.is_cuda(),
              "torch_csr was built without CUDA, but got a CUDA tensor. Put nvcc on PATH or set CUDA_HOME, "
              "then rebuild from the source folder: "
              "TORCH_CSR_CUDA=1 pip install --no-build-isolation --force-reinstall --no-deps .");
  C10_THROW_ERROR(NotImplementedError, c10::str("torch_csr runs on the CPU and CUDA, not on ", device));
}

template <typename Function>
Function* backend_for(c10::Device device, Function* on_cpu, Function* on_cuda) {
  if (device.is_cpu()) return on_cpu;
  if (device.is_cuda() && on_cuda != nullptr) return on_cuda;
  refuse_device(device);
}

}  // namespace aten_csr

// ATEN_CSR_BACKEND(device, mm)(a, b, ...) calls that device's `mm`.
#ifdef ATEN_CSR_WITH_CUDA
#define ATEN_CSR_BACKEND(device, name) \
  ::aten_csr::backend_for(device, &::aten_csr::cpu::name, &::aten_csr::cuda::name)
#else
#define ATEN_CSR_BACKEND(device, name) \
  ::aten_csr::backend_for<decltype(::aten_csr::cpu::name)>(device, &::aten_csr::cpu::name, nullptr)
#endif
