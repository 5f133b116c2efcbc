// Walks a pattern for a pass of attention. A block takes one tile of the merge path, and each group an equal
// share of it. A row that spans shares is merged in a fixed order: from the `tail` that is left by the share
// in which it begins, and the `head` of each later one.
#pragma once

#include "aten_csr/kernels/attention_passes.cuh"
#include "aten_csr/kernels/balance.cuh"

namespace aten_csr::kernels {

template <typename Partial>
struct AttentionSeams {
  Cut* cuts;               // [tiles + 1]
  Partial *heads, *tails;  // [slabs, tiles, threads of a group]
};

// The place of thread `member` of a group.
__device__ __forceinline__ HeadLane place_in(const Attention& p, const AttentionLaunch& config, uint32_t slab,
                                             int member) {
  const uint32_t head = (slab << config.heads_log2()) + (member >> config.lanes_log2);
  const int lanes = 1 << config.lanes_log2;
  return {head, member & (lanes - 1), lanes, head < p.heads};
}

// A tile in shared memory. It has `entries` indices, and `rows` rows end in it.
struct StagedTile {
  Cut begin;
  int rows, entries;
  const uint32_t* nodes;
  const int* ends;  // The last is `entries`, for the row that the tile leaves open.
  bool valid;

  // The row and entry that lie `distance` into the tile.
  __device__ int2 cut(int distance) const {
    const int row =
        first_past(0, rows, [&](int r) { return ends[r] + kAttentionRowWeight * (r + 1) > distance; });
    return {row, smaller(distance - kAttentionRowWeight * row, ends[row])};
  }
};

// Indices and ends share one buffer. The slack is for a cut inside a row's end, and for the last step.
inline int staging_words(const AttentionLaunch& config) {
  return config.tile + kWarp;
}

// A warp finds one border between tiles, for all the slabs.
static __global__ void __launch_bounds__(kThreads)
    find_attention_cuts(const Csr a, const AttentionLaunch config, Cut* cuts) {
  trigger_dependent_launch();
  const int64_t i = grid_thread() / kWarp;
  if (i > config.tiles) return;
  Cut cut = i == 0 ? Cut{0, 0} : Cut{a.rows, a.nnz};
  if (i > 0 && i < config.tiles) cut = find_cut(a, 0, kAttentionRowWeight, i * config.tile);
  if (lane_id() == 0) cuts[i] = cut;
}

// The block calls take(i, indices[i]) for each i below `count`. A tile's loads are all in flight at once.
template <typename Take>
__device__ __forceinline__ void for_each_index(IndexArray indices, int count, Take take) {
  constexpr int kBatch = kLargestAttentionTile / kThreads;
  indices.visit([&](auto* from) {
#pragma unroll 1
    for (int base = threadIdx.x; base < count; base += kBatch * kThreads) {
      std::decay_t<decltype(*from)> loaded[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u)
        loaded[u] = u * kThreads < count - base ? load_streaming(from + base + u * kThreads) : 0;
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (u * kThreads < count - base) take(base + u * kThreads, loaded[u]);
      }
    }
  });
}

// Copies and checks a tile, and checks its part of `order` if that is given. The whole block calls it.
__device__ __forceinline__ StagedTile stage_tile(const Csr& a, IndexArray order,
                                                 const AttentionLaunch& config, Cut begin, Cut end,
                                                 uint32_t* buffer) {
  if (begin.entry < 0 || end.entry < begin.entry || end.entry > a.nnz || end.row < begin.row ||
      end.entry - begin.entry + kAttentionRowWeight * (end.row - begin.row - 1) > config.tile) {
    return {};
  }
  const int rows = end.row - begin.row, entries = end.entry - begin.entry;
  int* ends = reinterpret_cast<int*>(buffer + entries);
  const auto load_row = [&](int r) {
    Span span{};
    if (r < rows) (a.crow + begin.row).visit([&](auto* crow) { span = {crow[r], crow[r + 1]}; });
    return span;
  };
  Span span = load_row(threadIdx.x);  // Arrives while the indices do.
  bool valid = (begin.row > 0 || a.crow[0] == 0) && (end.row < a.rows || a.crow[a.rows] == a.nnz);
  for_each_index(a.col + begin.entry, entries, [&](int i, int64_t node) {
    valid &= in_range(node, a.cols);
    buffer[i] = node;
  });
  if (order.data != nullptr)
    for_each_index(order + begin.entry, entries,
                   [&](int, int64_t entry) { valid &= in_range(entry, a.nnz); });
#pragma unroll 1
  for (int r = threadIdx.x; r < rows; span = load_row(r += kThreads)) {
    valid &= 0 <= span.begin && span.begin <= span.end && in_range(span.end - begin.entry, entries + 1);
    ends[r] = span.end - begin.entry;
  }
  if (threadIdx.x == 0) ends[rows] = entries;
  return {begin, rows, entries, buffer, ends, __syncthreads_and(valid) != 0};
}

template <typename Pass>
__global__ void __launch_bounds__(kThreads, resident_blocks(Pass::kBlocks))
    attend_tiles(const __grid_constant__ Attention p, const Csr a, const AttentionLaunch config,
                 const AttentionSeams<typename Pass::Partial> seams) {
  using Partial = typename Pass::Partial;
  extern __shared__ uint4 shared[];
  __shared__ int first_rows[kThreads];
  auto* heads = reinterpret_cast<Partial*>(shared);
  // All tiles of a slab run before the next slab, so that its heads stay in L2.
  const unsigned tiles = config.tiles, index = blockIdx.x % tiles, slab = blockIdx.x / tiles;
  wait_for_primary();
  const StagedTile tile = stage_tile(a, Pass::kReadsOrder ? p.order : IndexArray{}, config, seams.cuts[index],
                                     seams.cuts[index + 1], reinterpret_cast<uint32_t*>(heads + kThreads));
  if (!tile.valid) return assert_indices(false);
  __builtin_assume(__isShared(tile.nodes));  // The compiler loses track, and would use slower loads.
  __builtin_assume(__isShared(tile.ends));

  const int group_log2 = config.group_log2, group = threadIdx.x >> group_log2,
            groups = kThreads >> group_log2;
  const int member = threadIdx.x - (group << group_log2);
  Pass pass(p, place_in(p, config, slab, member));
  // An odd share spreads the groups over the banks of shared memory.
  const int share =
      (tile.entries + kAttentionRowWeight * tile.rows + groups - 1) >> (ceil_log2(kThreads) - group_log2) | 1;
  const auto [first_row, first_entry] = tile.cut(group * share);
  const auto [last_row, stop] = tile.cut((group + 1) * share);
  first_rows[threadIdx.x] = first_row;

  Partial partial;
  int row = first_row, entry = first_entry;
  bool is_new = true;
  // A group that is done takes empty steps, so that the warp can exchange values.
  do {
    const int row_end = smaller(tile.ends[row], stop), size = smaller(row_end - entry, int{Pass::kStep});
    if (is_new && size > 0) pass.open(tile.begin.row + row);
    pass.add(partial, {tile.nodes + entry, size, tile.begin.entry + entry});
    entry += size;
    is_new = entry == row_end && row < last_row;
    if (is_new) {
      if (row == first_row) {
        heads[threadIdx.x] = partial;
      } else {
        pass.write(tile.begin.row + row, partial);
      }
      partial = {};
      ++row;
    }
  } while (__any_sync(kAllLanes, row < last_row || entry < stop));
  if (first_row == last_row) heads[threadIdx.x] = partial;
  __syncthreads();

  const auto merge_heads = [&](int of_row) {
#pragma unroll 1
    for (int t = threadIdx.x + (1 << group_log2); t < kThreads && first_rows[t] == of_row;
         t += 1 << group_log2)
      partial.merge(heads[t]);
  };
  const int64_t slot = (int64_t{blockIdx.x} << group_log2) + member;
  if (first_row < last_row) {
    merge_heads(last_row);
    if (last_row < tile.rows) {
      pass.write(tile.begin.row + last_row, partial);
    } else {
      seams.tails[slot] = partial;
    }
  }
  if (group == 0) {
    partial = heads[threadIdx.x];
    merge_heads(0);
    seams.heads[slot] = partial;
  }
}

// A warp finishes one head of the first row that ends in a tile. Its spare lanes split the row's tiles.
template <typename Pass>
__global__ void __launch_bounds__(kThreads)
    close_attention_seams(const __grid_constant__ Attention p, const Csr a, const AttentionLaunch config,
                          const AttentionSeams<typename Pass::Partial> seams) {
  const unsigned warp = grid_thread() / kWarp, heads = p.heads, tile = warp / heads, head = warp % heads;
  wait_for_primary();
  if (tile >= config.tiles) return;
  const int64_t row = seams.cuts[tile].row;
  if (seams.cuts[tile + 1].row == row) return;
  // The tile in which the row before it ends.
  const int64_t opening = row == 0 ? -1 : (a.crow[row] + kAttentionRowWeight * row - 1) / config.tile;
  const int lanes = 1 << config.lanes_log2, slab_log2 = config.heads_log2();
  const int slab = head >> slab_log2, part = lane_id() >> config.lanes_log2;
  const int member = ((head - (slab << slab_log2)) << config.lanes_log2) + (lane_id() & (lanes - 1));
  const int64_t first = larger<int64_t>(opening, 0);
  typename Pass::Partial total;
#pragma unroll 2
  for (int64_t t = first + part; t <= tile; t += kWarp >> config.lanes_log2)
    total.merge((t == opening ? seams.tails
                              : seams.heads)[((slab * config.tiles + t) << config.group_log2) + member]);
#pragma unroll 1
  for (int distance = lanes; distance < kWarp && distance >> config.lanes_log2 <= tile - first; distance *= 2)
    total.merge(shuffle(total, lane_id() ^ distance));
  if (part == 0) Pass(p, place_in(p, config, slab, member)).write(row, total);
}

template <template <typename, bool> class Pass, typename Score>
void launch_attention(const Attention& p, const Csr& a, const AttentionLaunch& config, void* workspace,
                      const Queue& queue) {
  using Partial = typename Pass<Score, false>::Partial;
  auto* cuts = static_cast<Cut*>(workspace);
  auto* heads = reinterpret_cast<Partial*>(cuts + config.tiles + 1);
  const AttentionSeams<Partial> seams{cuts, heads, heads + config.seam_threads()};
  const size_t shared_bytes = kThreads * sizeof(Partial) + staging_words(config) * sizeof(uint32_t);
  const unsigned seam_warps = grid_size(config.tiles * p.heads);
  find_attention_cuts<<<grid_size(ceil_div(config.tiles + 1, kThreads / kWarp)), kThreads, 0, queue.stream>>>(
      a, config, cuts);
  if (p.bias.data != nullptr || p.seed != nullptr) {
    launch_dependent<attend_tiles<Pass<Score, true>>>(config.slabs * config.tiles, shared_bytes, queue, p, a,
                                                      config, seams);
  } else {
    launch_dependent<attend_tiles<Pass<Score, false>>>(config.slabs * config.tiles, shared_bytes, queue, p, a,
                                                       config, seams);
  }
  if (cudaPeekAtLastError() != cudaSuccess) return;  // No seam was written.
  launch_dependent<close_attention_seams<Pass<Score, false>>>(ceil_div(seam_warps, kThreads / kWarp), 0,
                                                              queue, p, a, config, seams);
}

}  // namespace aten_csr::kernels
