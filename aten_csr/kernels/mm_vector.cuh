// A tile of the merge path times a vector. Threads fetch the products side by side, and a segmented scan sums
// them, so that the cost of an entry does not depend on the length of its row.
#pragma once

#include "aten_csr/kernels/mm_lanes.cuh"
#include "aten_csr/kernels/mm_tiles.cuh"

#ifndef VECTOR_BLOCKS
#define VECTOR_BLOCKS 5
#endif

namespace aten_csr::kernels {

// Turns `terms` into running sums that start again after each flag. The whole block calls it.
template <typename A>
__device__ __forceinline__ void scan_segments(A* terms, const uint8_t* flags) {
  struct alignas(kPackBytes) Run {
    A terms[kVectorEntries];
  };
  static_assert(kVectorEntries == sizeof(uint64_t));
  __shared__ A warp_sums[kThreads / kWarp];
  __shared__ bool warp_flags[kThreads / kWarp];
  Run run = reinterpret_cast<const Run*>(terms)[threadIdx.x];
  const uint64_t own_flags = reinterpret_cast<const uint64_t*>(flags)[threadIdx.x];
  const auto ends_at = [&](int i) { return (own_flags >> 8 * i & 1) != 0; };
  A open = 0;
#pragma unroll
  for (int i = 0; i < kVectorEntries; ++i) open = ends_at(i) ? 0 : open + run.terms[i];

  const int lane = lane_id();
  const unsigned flagged = __ballot_sync(kAllLanes, own_flags != 0);
  const int reach = smaller(lane, __clz(flagged << (kWarp - 1 - lane)));  // Lanes back to the last flag.
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const A other = __shfl_up_sync(kAllLanes, open, distance);
    if (distance <= reach) open += other;
  }
  if (lane == kWarp - 1) {
    warp_sums[warp_id()] = open;
    warp_flags[warp_id()] = flagged != 0;
  }
  A sum = __shfl_up_sync(kAllLanes, open, 1);
  if (lane == 0) sum = 0;
  __syncthreads();
  if ((flagged & ((1u << lane) - 1)) == 0) {
#pragma unroll 1
    for (int w = warp_id() - 1; w >= 0; --w) {
      sum += warp_sums[w];
      if (warp_flags[w]) break;
    }
  }
#pragma unroll
  for (int i = 0; i < kVectorEntries; ++i) {
    run.terms[i] += sum;
    sum = ends_at(i) ? 0 : run.terms[i];
  }
  reinterpret_cast<Run*>(terms)[threadIdx.x] = run;
  __syncthreads();
}

template <typename T>
__global__ void __launch_bounds__(kThreads, resident_blocks(sizeof(T) > 4 ? 4 : VECTOR_BLOCKS))
    multiply_vector(const TypedProduct<T> p, const MmPlan plan, const MergeBuffers<Acc<T>> buffers) {
  constexpr int kEntries = kVectorEntries * kThreads;
  __shared__ alignas(kPackBytes) Acc<T> sums[kEntries];
  __shared__ alignas(sizeof(uint64_t)) uint8_t ends_row[kEntries];
  __shared__ int16_t last_entries[kEntries / kVectorRowWeight + 1];  // -1 for a row without any here.
  reinterpret_cast<uint64_t*>(ends_row)[threadIdx.x] = 0;
  __syncthreads();
  const unsigned tiles = plan.tiles, matrix = blockIdx.x < tiles ? 0 : blockIdx.x / tiles;
  const MergeTile tile = open_tile(p.a, plan, buffers.cuts, matrix, blockIdx.x - matrix * tiles);
  if (!tile.valid) return assert_indices(false);

  bool valid = true;
  const Span own_row = load_row(p.a, matrix, tile, threadIdx.x);
  const SingleLanes<T> lanes(p, matrix, 0, 0);
  stage_entries<kVectorEntries>(p, lanes, tile.begin.entry, tile.entries, threadIdx.x, kThreads, valid,
                                [&](int i, Acc<T> product) { sums[i] = product; });
  list_rows(p.a, plan, matrix, tile, own_row, buffers.seams + blockIdx.x, valid,
            [&](int r, int begin, int end) {
              last_entries[r] = begin < end ? end - 1 : -1;
              if (begin < end) ends_row[end - 1] = 1;
            });
  if (!__syncthreads_and(valid)) return assert_indices(valid);
  scan_segments(sums, ends_row);

#pragma unroll 1
  for (int r = threadIdx.x; r < tile.rows; r += kThreads) {
    const Acc<T> sum = last_entries[r] < 0 ? 0 : sums[last_entries[r]];
    if (r == 0) {
      buffers.heads[blockIdx.x] = sum;
    } else {
      lanes.write(p, tile.begin.row + r, {{sum}});
    }
  }
  if (threadIdx.x == kThreads - 1) {
    const int last = tile.entries - 1;
    buffers.tails[blockIdx.x] = last < 0 || ends_row[last] ? 0 : sums[last];
  }
}

template <typename T>
void launch_vector(const Product& p, const MmPlan& plan, void* workspace, const Queue& queue) {
  launch_tiles<multiply_vector<T>, Summing<T>>(p, plan, 0, workspace, queue);
}

}  // namespace aten_csr::kernels
