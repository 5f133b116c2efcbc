// The choice between Rows and Merge where it depends on the rows' lengths, which the host cannot see without
// a sync. Both are launched, Rows first. Each block reads the same sample of rows, so exactly one kernel
// runs.
#pragma once

#include "aten_csr/kernels/device.cuh"
#include "aten_csr/kernels/mm.h"

namespace aten_csr::kernels {

// Whether the product is the other kernel's. The whole block calls it.
//
// Rows is an ordinary launch, so all earlier work has ended when it starts, and it uses no workspace. Its
// followers may therefore read `crow` and write the workspace before `await_leader`.
__device__ __forceinline__ bool stands_down(const Csr& a, const MmPlan& plan) {
  constexpr int kSamples = 64, kFewestOdd = 8;
  constexpr uint64_t kGoldenStep = 0x9e3779b97f4a7c15;  // Covers the rows evenly, and follows no period.
  if (!plan.has_rival) return false;
  bool is_odd = false;
  if (threadIdx.x < kSamples) {
    const int64_t row = __umul64hi((threadIdx.x + 1) * kGoldenStep, a.rows);
    const int64_t length = static_cast<uint64_t>(a.crow[row + 1]) - a.crow[row];
    is_odd = length < plan.mean_row / 2 || length > longest_usual_row(plan.mean_row);
  }
  const bool is_uneven = __syncthreads_count(is_odd) >= kFewestOdd;
  return is_uneven != (plan.kernel == MmKernel::Merge);
}

// For a follower that stands down. Its grid must not end before its leader's, since later work waits for the
// last grid alone.
__device__ __forceinline__ void hand_on() {
  release_follower();
  if (blockIdx.x == 0) await_leader();
}

}  // namespace aten_csr::kernels
