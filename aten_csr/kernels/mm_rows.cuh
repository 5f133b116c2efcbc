// The product with a team of threads for each row. Neighbouring rows run side by side and sweep the columns
// together, so they find each other's rows of `b` in L1. A long row is summed by its whole block.
#pragma once

#include "aten_csr/kernels/mm_choice.cuh"
#include "aten_csr/kernels/mm_lanes.cuh"

namespace aten_csr::kernels {

// Shared memory per warp: kStepEntries entries for each thread, and padding between teams against bank
// conflicts.
constexpr int kWarpSlots = (kStepEntries + 1) * kWarp, kTeamPadding = 2;

// A team's sum over `span`. The whole warp calls it.
template <typename Lanes>
__device__ __forceinline__ auto sum_chunks(const Product& p, const Lanes& lanes, Span span, int team_log2,
                                           int group_log2, typename Lanes::Entry* warp_slots, bool& valid) {
  using Entry = typename Lanes::Entry;
  constexpr int kOwnEntries = Lanes::kColumns == 1 ? kVectorEntries : kStepEntries;
  const int team = 1 << team_log2, member = lane_id() & (team - 1), chunk = kOwnEntries * team;
  auto partial = Lanes::Partial::identity();
  for (int64_t first = span.begin; __any_sync(kAllLanes, first < span.end); first += chunk) {
    const int count = larger<int64_t>(0, smaller<int64_t>(span.end - first, chunk));
    Entry own[kOwnEntries];
    stage_entries<kOwnEntries>(p, lanes, first, count, member, team, valid, own);
    const auto exists = [&](int u) { return u * team < count - member; };
    if constexpr (Lanes::kColumns == 1) {
#pragma unroll
      for (int u = 0; u < kOwnEntries; ++u) partial.states[0] += exists(u) ? own[u] : 0;
    } else if (group_log2 == 0) {
      if (exists(0)) Step<Lanes>(lanes, own, kStepEntries).add(partial, 0, exists);
    } else {
      Entry* slots = warp_slots + (lane_id() >> team_log2) * (chunk + kTeamPadding);
#pragma unroll
      for (int u = 0; u < kOwnEntries; ++u) slots[member + u * team] = own[u];
      __syncwarp();
      // Without a running pointer, the compiler recomputes `slots` in every step to save a register.
      const int own_first = (member >> group_log2) * kStepEntries, stride = chunk >> group_log2;
      const Entry* next = slots + own_first;
#pragma unroll 1
      for (int left = count - own_first; left > 0; left -= stride, next += stride) {
        uint4 packs[sizeof(own) / kPackBytes];
#pragma unroll
        for (int i = 0; i < sizeof(own) / kPackBytes; ++i) packs[i] = reinterpret_cast<const uint4*>(next)[i];
        memcpy(own, packs, sizeof(own));
        Step<Lanes>(lanes, own, Lanes::kIsAdjacent ? kStepEntries : left).add(partial, 0, [&](int u) {
          return u == 0 || u < left;
        });
      }
      __syncwarp();
    }
  }
  merge_team(partial, group_log2, team_log2);
  return partial;
}

// The block's sum over `span`, in its first group. The whole block calls it.
template <typename Lanes>
__device__ __forceinline__ auto sum_by_block(const Product& p, const Lanes& lanes, Span span, int group_log2,
                                             typename Lanes::Entry* slots, bool& valid) {
  using Partial = typename Lanes::Partial;
  static_assert(kWarp * sizeof(Partial) <= kWarpSlots * sizeof(*slots));
  const auto sums_of = [&](int warp) { return reinterpret_cast<Partial*>(slots + warp * kWarpSlots); };
  const int warps = blockDim.x / kWarp;
  const int64_t part = round_up((span.size() >> (__ffs(warps) - 1)) + 1, kStepEntries);
  span.begin = smaller(span.begin + warp_id() * part, span.end);
  span.end = smaller(span.begin + part, span.end);
  Partial sum =
      sum_chunks(p, lanes, span, ceil_log2(kWarp), group_log2, slots + warp_id() * kWarpSlots, valid);
  if (lane_id() < 1 << group_log2) sums_of(warp_id())[lane_id()] = sum;
  __syncthreads();
  if (threadIdx.x < 1 << group_log2) {
#pragma unroll 1
    for (int warp = 1; warp < warps; ++warp) sum.merge(sums_of(warp)[threadIdx.x]);
  }
  __syncthreads();
  return sum;
}

// The row of the team that `thread` belongs to. It may lie past the last.
__device__ __forceinline__ int64_t row_of_team(const MmLaunch& config, unsigned block, unsigned thread) {
  const int64_t team = thread >> config.team_log2, teams = config.threads >> config.team_log2;
  return config.interleaves ? team * config.row_blocks + block : block * teams + team;
}

template <typename Lanes>
__global__ void __launch_bounds__(kMaxRowsThreads)
    multiply_rows(const TypedProduct<typename Lanes::T> p, const MmLaunch config) {
  extern __shared__ uint4 staging[];
  __shared__ unsigned long_teams[kMaxRowsThreads / kWarp];
  auto* slots = reinterpret_cast<typename Lanes::Entry*>(staging);
  const auto group_log2_at = [](const BlockPlace& at) { return Lanes::kColumns == 1 ? 0 : at.group_log2; };
  if (config.device_chooses) trigger_dependent_launch();
  if (should_skip(p.a, config)) return;
  bool valid = true, is_long;
  {
    const BlockPlace at(config.row_blocks, config);
    const int group_log2 = group_log2_at(at);
    const int64_t row = row_of_team(config, at.index, threadIdx.x);
    const Span span = row < p.a.rows ? row_span(p.a, at.matrix, row, valid) : Span{0, 0};
    is_long = span.size() > config.long_row;
    const Lanes lanes(p, at.matrix, at.slab, group_log2);
    const auto sum = sum_chunks(p, lanes, is_long ? Span{0, 0} : span, config.team_log2, group_log2,
                                slots + warp_id() * kWarpSlots, valid);
    const int member = threadIdx.x & ((1 << config.team_log2) - 1);
    if (row < p.a.rows && !is_long && member >> group_log2 == 0) lanes.write(p, row, sum);
    is_long &= member == 0;
  }

  const unsigned leaders = __ballot_sync(kAllLanes, is_long);
  if (lane_id() == 0) long_teams[warp_id()] = leaders;
  if (__syncthreads_or(is_long)) {
    for (int warp = 0; warp < blockDim.x / kWarp; ++warp) {
      for (unsigned left = long_teams[warp]; left != 0; left &= left - 1) {
        const BlockPlace at(config.row_blocks, config);
        const int group_log2 = group_log2_at(at);
        const Lanes lanes(p, at.matrix, at.slab, group_log2);
        const int64_t row = row_of_team(config, at.index, warp * kWarp + __ffs(left) - 1);
        const auto sum =
            sum_by_block(p, lanes, row_span(p.a, at.matrix, row, valid), group_log2, slots, valid);
        if (threadIdx.x >> group_log2 == 0) lanes.write(p, row, sum);
      }
    }
  }
  assert_indices(valid);
}

template <typename Lanes>
void launch_rows(const Product& p, const MmLaunch& config, const Queue& queue) {
  const unsigned blocks = grid_size(p.a.batch * config.slabs * config.row_blocks);
  const size_t shared_bytes = config.threads / kWarp * kWarpSlots * sizeof(typename Lanes::Entry);
  multiply_rows<Lanes>
      <<<blocks, config.threads, shared_bytes, queue.stream>>>(TypedProduct<typename Lanes::T>(p), config);
}

}  // namespace aten_csr::kernels
