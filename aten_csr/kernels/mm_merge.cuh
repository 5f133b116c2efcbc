// The Merge kernel for a matrix `b`: a block takes one tile of the merge path, and each group an equal share
// of it.
#pragma once

#include "aten_csr/kernels/mm_choice.cuh"
#include "aten_csr/kernels/mm_lanes.cuh"
#include "aten_csr/kernels/mm_tiles.cuh"

namespace aten_csr::kernels {

static __global__ void __launch_bounds__(kThreads)
    find_borders(const Csr a, const MmLaunch config, Cut* cuts) {
  if (should_skip(a, config)) return exit_skipped();
  wait_for_primary();
  trigger_dependent_launch();
  const int64_t i = grid_thread() / kWarp;
  if (i >= a.patterns() * (config.tiles + 1)) return;
  const Cut cut = tile_border(a, config, i / (config.tiles + 1), i % (config.tiles + 1));
  if (lane_id() == 0) cuts[i] = cut;
}

// Finds the rows and entries of this block's tile. The whole block calls it, once.
__device__ __forceinline__ MergeTile open_tile(const Csr& a, const MmLaunch& config, const Cut* all_cuts,
                                               int64_t matrix, int64_t index) {
  __shared__ Cut borders[2];
  wait_for_primary();
  trigger_dependent_launch();
  if (all_cuts != nullptr) {
    const Cut* cuts = all_cuts + (a.patterns() == 1 ? 0 : matrix * (config.tiles + 1)) + index;
    return tile_between(a, config, index, cuts[0], cuts[1]);
  }
  if (warp_id() < 2) {
    const Cut cut = tile_border(a, config, matrix, index + warp_id());
    if (lane_id() == 0) borders[warp_id()] = cut;
  }
  __syncthreads();
  return tile_between(a, config, index, borders[0], borders[1]);
}

// The unchecked entries of the tile's row `r`, if it ends in the tile.
__device__ __forceinline__ Span load_row(const Csr& a, int64_t matrix, const MergeTile& tile, int r) {
  Span span{};
  if (r < tile.rows)
    (a.crow_of(matrix) + tile.begin.row).visit([&](auto* crow) { span = {crow[r], crow[r + 1]}; });
  return span;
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

// What a block keeps in shared memory while it multiplies, to spare registers.
template <typename Lanes>
struct MergeShared {
  typename Lanes::Partial heads[kThreads];  // A group's part of the first row that it finishes.
  int64_t first_row;
  int16_t group_rows[kThreads + 1];  // Where each group begins, counted from `first_row`.
};

// Reads and checks the tile's entries, and the ends of its rows, counted from its first entry. The whole
// block calls it.
template <typename Lanes>
__device__ __forceinline__ bool stage_tile(const Product& p, const MmLaunch& config, const Lanes& lanes,
                                           const MergeTile& tile, typename Lanes::Entry* entries, int* ends,
                                           Seam* seam) {
  constexpr int kBatch = 4;
  bool valid = true;
  Span span = load_row(p.a, lanes.matrix, tile, threadIdx.x);  // Arrives while the entries do.
  for (int base = threadIdx.x; base < tile.entries; base += kBatch * kThreads) {
    typename Lanes::Entry own[kBatch];
    stage_entries(p, lanes, tile.begin.entry, tile.entries, base, kThreads, valid, own);
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (base + u * kThreads < tile.entries) entries[base + u * kThreads] = own[u];
    }
  }
  if (threadIdx.x == 0 && seam != nullptr)
    *seam = seam_of(p.a, config, lanes.matrix, tile, span.begin, valid);
#pragma unroll 1
  for (int r = threadIdx.x; r < tile.rows; r += kThreads) {
    if (r >= kThreads) span = load_row(p.a, lanes.matrix, tile, r);
    valid &= span.begin <= span.end && in_range(span.end - tile.begin.entry, tile.entries + 1);
    ends[r] = span.end - tile.begin.entry;
  }
  if (threadIdx.x == 0) ends[tile.rows] = tile.entries;
  const bool is_all_valid = __syncthreads_and(valid);
  assert_indices(valid);
  return is_all_valid;
}

// Walks this group's share, and returns its part of the row that it leaves unfinished. A step runs on across
// the ends of rows, so short rows keep as many loads in flight as long ones.
template <bool kIsPlain, typename Lanes>
__device__ __forceinline__ auto walk_share(const TypedProduct<typename Lanes::T>& p, const MmLaunch& config,
                                           const Lanes& lanes, const MergeTile& tile,
                                           const typename Lanes::Entry* entries, const int* ends,
                                           MergeShared<Lanes>& shared) {
  using T = typename Lanes::T;
  const int group = threadIdx.x >> config.group_log2;
  const int from = tile.lead + group * config.share, to = from + config.share;
  const auto row_at = [&](int distance, int low, int high) {
    return first_past(low, high, [&](int r) { return ends[r] + kRowWeight * (r + 1) > distance; });
  };
  const int first_row = row_at(from, 0, tile.rows);
  const int last_row = row_at(to, first_row, smaller(tile.rows, first_row + config.share));
  const int last_entry = smaller(to - kRowWeight * last_row, ends[last_row]);
  if (threadIdx.x == 0) shared.first_row = tile.begin.row, shared.group_rows[0] = first_row;
  if (threadIdx.x == group << config.group_log2) shared.group_rows[group + 1] = last_row;

  T* out = kIsPlain ? opaque(p.out.template at<T>(lanes.matrix, tile.begin.row, lanes.first)) : nullptr;
  int row = first_row, row_end = ends[row];
  auto partial = Lanes::Partial::identity();
  const auto end_row = [&] {
    if (row == first_row) {
      shared.heads[threadIdx.x] = partial;
    } else if constexpr (!kIsPlain) {
      lanes.write(p, tile.begin.row + row, partial);
    } else if (lanes.count > 0) {
      T results[Lanes::kColumns];
#pragma unroll
      for (int j = 0; j < Lanes::kColumns; ++j) results[j] = narrow<T>(partial.states[j]);
      lanes.store(p, out + row * static_cast<uint32_t>(p.out.row_stride), results, 1);
    }
    partial = Lanes::Partial::identity();
    row_end = ends[++row];
  };
#pragma unroll 1
  for (int entry = smaller(from - kRowWeight * row, row_end); entry < last_entry; entry += kStepEntries) {
    const Step<Lanes> step(lanes, entries + entry, last_entry - entry);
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

template <typename Lanes, bool kIsPlain>
constexpr int kMergeBlocks = sizeof(typename Lanes::State) > 4                        ? 2
                             : kIsPlain && Lanes::kIsAdjacent && Lanes::kColumns <= 4 ? 5
                                                                                      : 4;

// With `kIsPlain` the kernel needs fewer registers, and is up to a tenth faster.
template <typename Lanes, bool kIsPlain>
__global__ void __launch_bounds__(kThreads, resident_blocks(kMergeBlocks<Lanes, kIsPlain>))
    multiply_tiles(const TypedProduct<typename Lanes::T> p, const MmLaunch config,
                   const MergeBuffers<typename Lanes::State> buffers) {
  using Partial = typename Lanes::Partial;
  __shared__ MergeShared<Lanes> shared;
  extern __shared__ uint4 staging[];
  Partial tail;
  {
    const BlockPlace at(config.tiles, config.slabs);
    Seam* seam = at.slab == 0 ? buffers.seams + (at.matrix * config.tiles + at.index) : nullptr;
    if (should_skip(p.a, config)) {
      if (threadIdx.x == 0 && seam != nullptr) *seam = Seam{};
      return exit_skipped();
    }
    const Lanes lanes(p, at.matrix, at.slab, config.group_log2);
    const MergeTile tile = open_tile(p.a, config, buffers.cuts, at.matrix, at.index);
    if (!tile.valid) return refuse_tile(seam);
    // A tile holds rows or entries, so one buffer serves both.
    auto* entries = reinterpret_cast<typename Lanes::Entry*>(staging);
    int* ends = reinterpret_cast<int*>(entries + tile.entries + kStepEntries);
    if (!stage_tile(p, config, lanes, tile, entries, ends, seam)) return;
    tail = walk_share<kIsPlain>(p, config, lanes, tile, entries, ends, shared);
  }
  __syncthreads();
  const BlockPlace at(config.tiles, config.slabs);
  const Lanes lanes(p, at.matrix, at.slab, config.group_log2);
  const int group = opaque(threadIdx.x) >> config.group_log2;
  const int first_row = shared.group_rows[group], last_row = shared.group_rows[group + 1];
  Partial head =
      carry_across_groups(tail, first_row, last_row, config.group_log2, reinterpret_cast<Partial*>(staging));
  const int64_t saved = (at.matrix * config.tiles + at.index) * p.n;
  if (last_row > first_row) {
    head.merge(shared.heads[threadIdx.x]);
    first_row > 0 ? lanes.write(p, shared.first_row + first_row, head)
                  : lanes.save(buffers.heads + saved, head);
  }
  if (group + 1 == kThreads >> config.group_log2) lanes.save(buffers.tails + saved, tail);
}

template <typename Lanes, bool kIsPlain>
void launch_merge(const Product& product, const MmLaunch& config, void* workspace, const Queue& queue) {
  const TypedProduct<typename Lanes::T> p(product);
  const auto buffers = merge_buffers<typename Lanes::State>(p, config, workspace);
  const int64_t blocks = p.a.batch * config.slabs * config.tiles;
  const size_t shared_bytes =
      std::max((config.tile + kRowWeight + kStepEntries + 1) * sizeof(typename Lanes::Entry),
               (kThreads / kWarp << config.group_log2) * sizeof(typename Lanes::Partial));
  if (config.cuts_first) {
    const int64_t warps = p.a.patterns() * (config.tiles + 1);
    launch_maybe_dependent<find_borders>(config.device_chooses, ceil_div(warps * kWarp, kThreads), 0, queue,
                                         p.a, config, buffers.cuts);
  }
  launch_maybe_dependent<multiply_tiles<Lanes, kIsPlain>>(config.device_chooses || config.cuts_first, blocks,
                                                          shared_bytes, queue, p, config, buffers);
  launch_close_seams<typename Lanes::Reducer>(p, config, buffers, queue);
}

}  // namespace aten_csr::kernels
