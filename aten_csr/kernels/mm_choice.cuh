// Chooses between the Rows and Merge kernels on the device, because the choice depends on row lengths that
// the host cannot read without a sync. Every block reads the same evidence, so exactly one kernel does the
// work.
#pragma once

#include "aten_csr/kernels/device.cuh"
#include "aten_csr/kernels/mm.h"

namespace aten_csr::kernels {

// One row in this many may be unusual, and the rows still count as even.
constexpr int kRowsPerOutlier = 8;

// The lengths are unchecked, and only steer the choice.
__device__ __forceinline__ int64_t length_of(const Csr& a, int64_t row) {
  return static_cast<uint64_t>(a.crow[row + 1]) - a.crow[row];
}

__device__ __forceinline__ bool is_outlier(int64_t length, const MmLaunch& config) {
  return length < config.mean_row / 2 || length > longest_usual_row(config.mean_row);
}

// Both product kernels are launched, Rows first. True if the row lengths select the other one. The
// whole block calls it.
//
// Rows is an ordinary launch, so all earlier work has ended when it starts, and it writes no workspace. The
// dependent launches after it may therefore read `crow` and the verdicts, and write the workspace before
// `wait_for_primary`.
__device__ __forceinline__ bool should_skip(const Csr& a, const MmLaunch& config) {
  constexpr int kSamples = 64;
  constexpr uint64_t kGoldenStep = 0x9e3779b97f4a7c15;  // Covers the rows evenly, and follows no period.
  if (!config.device_chooses) return false;
  bool is_uneven;
  if (config.verdicts != nullptr) {
    static_assert(kVerdicts == sizeof(uint32_t) * kWarp);
    is_uneven = __any_sync(kAllLanes, reinterpret_cast<const uint32_t*>(config.verdicts)[lane_id()] != 0);
  } else {
    const int64_t row = __umul64hi((threadIdx.x + 1) * kGoldenStep, a.rows);
    is_uneven = __syncthreads_count(threadIdx.x < kSamples && is_outlier(length_of(a, row), config)) >=
                kSamples / kRowsPerOutlier;
  }
  return is_uneven != (config.kernel == MmKernel::Merge);
}

// Ends a dependent kernel that is skipped. One block waits for the primary kernel, since later work on the
// stream waits only for the last grid.
__device__ __forceinline__ void exit_skipped() {
  trigger_dependent_launch();
  if (blockIdx.x == 0) wait_for_primary();
}

}  // namespace aten_csr::kernels
