// The choice between Rows and Merge where it depends on the rows' lengths, which the host cannot see without
// a sync. Both are launched, Rows first. Each block reads the same sample of rows, so exactly one kernel
// runs.
#pragma once

#include "aten_csr/kernels/device.cuh"
#include "aten_csr/kernels/mm.h"

namespace aten_csr::kernels {

constexpr int kSamples = 64;

// Unchecked: the kernel that runs checks `crow`.
__device__ __forceinline__ int64_t entries_between(const Csr& a, int64_t first_row, int64_t end_row) {
  return static_cast<uint64_t>(a.crow[end_row]) - a.crow[first_row];
}

__device__ __forceinline__ bool is_odd_row(const Csr& a, int64_t mean_row, int sample) {
  constexpr uint64_t kGoldenStep = 0x9e3779b97f4a7c15;  // Covers the rows evenly, and follows no period.
  const int64_t row = __umul64hi((sample + 1) * kGoldenStep, a.rows);
  const int64_t length = entries_between(a, row, row + 1);
  return length < mean_row / 2 || length > longest_usual_row(mean_row);
}

// A lone hub escapes the sampled rows, but shows in the sum of its stretch.
__device__ __forceinline__ bool is_heavy_stretch(const Csr& a, int64_t mean_row, int sample) {
  const int64_t first = a.rows * sample / kSamples, end = a.rows * (sample + 1) / kSamples;
  const int64_t usual = (end - first) * mean_row;
  return entries_between(a, first, end) > usual + larger(usual / 8, kHarmlessSkew * mean_row);
}

// Whether the product is the other kernel's. The whole block calls it.
//
// Rows is an ordinary launch, so all earlier work has ended when it starts, and it uses no workspace. Its
// followers may therefore read `crow` and write the workspace before `await_leader`.
__device__ __forceinline__ bool stands_down(const Csr& a, const MmPlan& plan) {
  constexpr int kFewestOdd = 8;
  if (!plan.has_rival) return false;
  const int sample = threadIdx.x % kSamples, test = threadIdx.x / kSamples;
  const bool is_odd = test == 0 && is_odd_row(a, plan.mean_row, sample);
  const bool is_heavy = test == 1 && is_heavy_stretch(a, plan.mean_row, sample);
  const bool is_uneven = __syncthreads_count(is_odd) >= kFewestOdd || __syncthreads_or(is_heavy);
  return is_uneven != (plan.kernel == MmKernel::Merge);
}

// For a follower that stands down. Its grid must not end before its leader's, since later work waits for the
// last grid alone.
__device__ __forceinline__ void hand_on() {
  release_follower();
  if (blockIdx.x == 0) await_leader();
}

}  // namespace aten_csr::kernels
