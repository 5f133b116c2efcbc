// Chooses between the Rows and Merge kernels on the device, because the choice depends on row lengths that
// the host cannot read without a sync. Every block reads the same sample, so exactly one kernel does the
// work.
#pragma once

#include "aten_csr/kernels/device.cuh"
#include "aten_csr/kernels/mm.h"

namespace aten_csr::kernels {

// Both product kernels are launched, Rows first. True if the row lengths select the other one. The
// whole block calls it.
//
// Rows is an ordinary launch, so all earlier work has ended when it starts. The dependent launches after it
// may therefore read `crow` before `wait_for_primary`.
__device__ __forceinline__ bool should_skip(const Csr& a, const MmLaunch& config) {
  constexpr int kSamples = 64, kFewestOutliers = 8;
  constexpr uint64_t kGoldenStep = 0x9e3779b97f4a7c15;  // Covers the rows evenly, and follows no period.
  if (!config.device_chooses) return false;
  bool is_outlier = false;
  if (threadIdx.x < kSamples) {
    const int64_t row = __umul64hi((threadIdx.x + 1) * kGoldenStep, a.rows);
    // Unchecked, since it only steers the choice.
    const uint64_t length = static_cast<uint64_t>(a.crow[row + 1]) - a.crow[row];
    is_outlier = length - (config.mean_row - config.usual_spread) > 2 * config.usual_spread;
  }
  const bool is_uneven = __syncthreads_count(is_outlier) >= kFewestOutliers;
  return is_uneven != (config.kernel == MmKernel::Merge);
}

// Ends a dependent kernel that is skipped. One block waits for the primary kernel, since later work on the
// stream waits only for the last grid.
__device__ __forceinline__ void exit_skipped() {
  trigger_dependent_launch();
  if (blockIdx.x == 0) wait_for_primary();
}

}  // namespace aten_csr::kernels
