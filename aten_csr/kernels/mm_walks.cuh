// The two ways in which a block of the Merge kernel works through the entries that it has staged.
#pragma once

#include "aten_csr/kernels/mm_lanes.cuh"
#include "aten_csr/kernels/mm_tiles.cuh"

namespace aten_csr::kernels {

// What a block keeps in shared memory while it multiplies, to spare registers.
template <typename Lanes>
struct MergeShared {
  typename Lanes::Partial heads[kThreads];  // A group's part of the first row that it finishes.
  int16_t group_rows[kThreads + 1];         // Where each group begins, counted from `first_row`.
  // Volatile, or the compiler would read them before a loop and hold what follows from them.
  volatile int64_t first_row, slab;
  volatile int64_t saved;  // The tile's offset in `heads` and `tails` of MergeBuffers.
  volatile unsigned matrix;
  volatile int group_log2;

  __device__ __forceinline__ Lanes lanes(const Product& p) const { return {p, matrix, slab, group_log2}; }
};

// A tile's entries, and the ends of its rows among them. The row after the last end is left open.
template <typename Lanes>
struct StagedTile : MergeTile {
  const typename Lanes::Entry* staged;
  const int* ends;
};

// Stores a whole row of a tile, where `kIsPlain` with less arithmetic.
template <bool kIsPlain, typename Lanes>
struct RowWriter {
  using T = typename Lanes::T;

  const TypedProduct<T>& p;
  const Lanes& lanes;
  const MergeShared<Lanes>& shared;
  T* out = kIsPlain ? opaque(p.out.template at<T>(lanes.matrix, shared.first_row, lanes.first)) : nullptr;

  __device__ __forceinline__ void operator()(int row, const typename Lanes::Partial& partial) const {
    if constexpr (!kIsPlain) {
      shared.lanes(p).write(p, shared.first_row + row, partial);
    } else if (lanes.count > 0) {
      T results[Lanes::kColumns];
#pragma unroll
      for (int j = 0; j < Lanes::kColumns; ++j) results[j] = narrow<T>(partial.states[j]);
      lanes.store(p, out + row * static_cast<uint32_t>(p.out.row_stride), results, 1);
    }
  }
};

// Whether teams that take the rows in turns would be busy for two thirds of the time. The whole block calls
// it.
template <typename Lanes>
__device__ __forceinline__ bool has_even_rows(const StagedTile<Lanes>& tile, int team_log2) {
  const int turns = (tile.rows << team_log2) / kThreads + 1;
  const int room = (tile.entries << team_log2) * 3 / (2 * kThreads);
  bool is_even = true;
  for (int r = threadIdx.x; r <= tile.rows; r += kThreads)
    is_even &= (tile.ends[r] - (r == 0 ? 0 : tile.ends[r - 1])) * turns <= room;
  return __syncthreads_and(is_even);
}

// Neighbouring teams take neighbouring rows. In a mesh they then load the same rows of `b` at the same time,
// which L1 fetches once.
template <bool kIsPlain, typename Lanes>
__device__ __forceinline__ void walk_rows(const TypedProduct<typename Lanes::T>& p, int team_log2,
                                          int group_log2, const Lanes& lanes, const StagedTile<Lanes>& tile,
                                          const MergeShared<Lanes>& shared,
                                          const MergeBuffers<typename Lanes::State>& buffers) {
  const RowWriter<kIsPlain, Lanes> write{p, lanes, shared};
  const int groups_log2 = team_log2 - group_log2;
  const auto own_group = [&] { return (opaque(threadIdx.x) & ((1 << team_log2) - 1)) >> group_log2; };
#pragma unroll 1
  for (int row = threadIdx.x >> team_log2; __any_sync(kAllLanes, row <= tile.rows);
       row += kThreads >> team_log2) {
    auto partial = Lanes::Partial::identity();
    if (row <= tile.rows) {
      const int begin = row == 0 ? 0 : tile.ends[row - 1], length = tile.ends[row] - begin,
                group = own_group();
      const int to = begin + (length * (group + 1) >> groups_log2);
#pragma unroll 1
      for (int entry = begin + (length * group >> groups_log2); entry < to; entry += kStepEntries) {
        Step<Lanes>(lanes, tile.staged + entry, to - entry).add(partial, 0, [&](int u) {
          return u == 0 || u < to - entry;
        });
      }
    }
    merge_team(partial, group_log2, team_log2);
    if (own_group() > 0 || row > tile.rows) continue;
    if (row > 0 && row < tile.rows) {
      write(row, partial);
    } else {
      shared.lanes(p).save((row == tile.rows ? buffers.tails : buffers.heads) + shared.saved, partial);
    }
  }
}

// Walks this group's share of the merge path, and returns its part of the row that it leaves unfinished. A
// step runs on across the ends of rows, so short rows keep as many loads in flight as long ones.
template <bool kIsPlain, typename Lanes>
__device__ __forceinline__ auto walk_share(const TypedProduct<typename Lanes::T>& p, int tile_length,
                                           int group_log2, const Lanes& lanes, const StagedTile<Lanes>& tile,
                                           MergeShared<Lanes>& shared) {
  const int* ends = tile.ends;
  const int group = threadIdx.x >> group_log2;
  const auto border = [&](unsigned g) -> int {
    return tile.lead + (g * tile_length << group_log2) / kThreads;
  };
  const int from = border(group), to = border(group + 1);
  const auto row_at = [&](int distance, int low, int high) {
    return first_past(low, high, [&](int r) { return ends[r] + kRowWeight * (r + 1) > distance; });
  };
  const int first_row = row_at(from, 0, tile.rows);
  const int last_row = row_at(to, first_row, smaller(tile.rows, first_row + to - from));
  const int last_entry = smaller(to - kRowWeight * last_row, ends[last_row]);
  if (threadIdx.x == 0) shared.group_rows[0] = first_row;
  if (threadIdx.x == group << group_log2) shared.group_rows[group + 1] = last_row;

  const RowWriter<kIsPlain, Lanes> write{p, lanes, shared};
  int row = first_row, row_end = ends[row];
  auto partial = Lanes::Partial::identity();
  const auto end_row = [&] {
    if (row == first_row) {
      shared.heads[threadIdx.x] = partial;
    } else {
      write(row, partial);
    }
    partial = Lanes::Partial::identity();
    row_end = ends[++row];
  };
#pragma unroll 1
  for (int entry = smaller(from - kRowWeight * row, row_end); entry < last_entry; entry += kStepEntries) {
    const Step<Lanes> step(lanes, tile.staged + entry, last_entry - entry);
    const auto bits_before = [&](int end) { return (1u << smaller(end - entry, kStepEntries)) - 1; };
#pragma unroll 1
    for (unsigned left = bits_before(last_entry);; end_row()) {
      const unsigned chosen = left & bits_before(row_end);
      step.add(partial, tile.begin.entry + entry, [&](int u) { return chosen >> u & 1; });
      if ((left ^= chosen) == 0) break;
    }
  }
#pragma unroll 1
  while (row < last_row) end_row();
  return partial;
}

// A segmented scan over the groups' `tail`s, their partial results for the rows that they leave unfinished.
// Returns what earlier groups hold of this group's `first_row`. Afterwards the last group's `tail` is the
// whole block's part of its `last_row`. Overwrites `scratch`.
template <typename Partial>
__device__ __forceinline__ Partial carry_across_groups(Partial& tail, int first_row, int last_row,
                                                       int group_log2, Partial* scratch) {
  __shared__ int warp_rows[kThreads / kWarp];
  const int group = 1 << group_log2, lane = lane_id(), warp = warp_id(), member = lane & (group - 1);
  for (int distance = group; distance < kWarp; distance *= 2) {
    const Partial other = shuffle(tail, lane - distance);
    if (shuffle(last_row, lane - distance) == last_row && lane >= distance) tail.merge(other);
  }
  Partial carry = shuffle(tail, lane - group);
  if (lane < group) carry = Partial::identity();
  if (lane >= kWarp - group) scratch[warp * group + member] = tail;
  if (lane == kWarp - 1) warp_rows[warp] = last_row;
  __syncthreads();
  Partial earlier = Partial::identity();
  for (int w = warp - 1; w >= 0 && warp_rows[w] == first_row; --w) earlier.merge(scratch[w * group + member]);
  carry.merge(earlier);
  if (first_row == last_row) tail.merge(earlier);
  return carry;
}

}  // namespace aten_csr::kernels
