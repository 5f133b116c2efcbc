// The Merge kernel for a matrix `b`: a block stages one tile of the merge path and multiplies it.
#pragma once

#include "aten_csr/kernels/mm_choice.cuh"
#include "aten_csr/kernels/mm_walks.cuh"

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
  if (should_skip(p.a, config)) return exit_skipped();
  Partial tail;
  {
    const BlockPlace at(config.tiles, config);
    Seam* seam = at.slab == 0 ? buffers.seams + (at.matrix * config.tiles + at.index) : nullptr;
    const Lanes lanes(p, at.matrix, at.slab, at.group_log2);
    const MergeTile tile = open_tile(p.a, config, buffers.cuts, at.matrix, at.index);
    if (!tile.valid) return refuse_tile(seam);
    // A tile holds rows or entries, so one buffer serves both.
    auto* entries = reinterpret_cast<typename Lanes::Entry*>(staging);
    int* ends = reinterpret_cast<int*>(entries + tile.entries + kStepEntries);
    if (threadIdx.x == 0) {
      shared.first_row = tile.begin.row, shared.saved = (at.matrix * config.tiles + at.index) * p.n;
      shared.matrix = at.matrix, shared.slab = at.slab, shared.group_log2 = at.group_log2;
    }
    if (!stage_tile(p, config, lanes, tile, entries, ends, seam)) return;
    const StagedTile<Lanes> staged{tile, entries, ends};
    if constexpr (Lanes::kIsAdjacent) {
      if (config.has_teams && has_even_rows(staged, config.team_log2))
        return walk_rows<kIsPlain>(p, config.team_log2, at.group_log2, lanes, staged, shared, buffers);
    }
    tail = walk_share<kIsPlain>(p, config.tile, at.group_log2, lanes, staged, shared);
  }
  __syncthreads();
  const Lanes lanes = shared.lanes(p);
  const int group_log2 = shared.group_log2, group = opaque(threadIdx.x) >> group_log2;
  const int first_row = shared.group_rows[group], last_row = shared.group_rows[group + 1];
  Partial head =
      carry_across_groups(tail, first_row, last_row, group_log2, reinterpret_cast<Partial*>(staging));
  if (last_row > first_row) {
    head.merge(shared.heads[threadIdx.x]);
    first_row > 0 ? lanes.write(p, shared.first_row + first_row, head)
                  : lanes.save(buffers.heads + shared.saved, head);
  }
  if (group + 1 == kThreads >> group_log2) lanes.save(buffers.tails + shared.saved, tail);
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
