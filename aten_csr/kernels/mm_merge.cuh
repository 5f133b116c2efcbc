// The product by merge path: every block, and every group in it, gets the same count of rows plus entries,
// however the entries fall. The parts of a row that is cut are combined in a fixed order.
#pragma once

#include "aten_csr/kernels/balance.cuh"
#include "aten_csr/kernels/mm_lanes.cuh"

namespace aten_csr::kernels {

// The first row that ends in a tile, or -1, and the tile in which that row began.
struct Seam {
  int64_t row, first_tile;
};

template <typename State>
struct MergeBuffers {
  const Cut* cuts;  // Null if each block searches for itself.
  Seam* seams;
  State *heads, *tails;  // [tiles, n]: a tile's part of its seam's row, and of the row that it leaves open.
};

__device__ __forceinline__ Cut tile_border(const Csr& a, const MmPlan& plan, int64_t matrix, int64_t tile) {
  if (tile == 0) return {0, 0};
  return tile == plan.tiles ? Cut{a.rows, a.nnz} : find_cut(a, matrix, plan.row_weight, tile * plan.tile);
}

static __global__ void __launch_bounds__(kThreads) find_borders(const Csr a, const MmPlan plan, Cut* cuts) {
  release_follower();
  const int64_t i = grid_thread() / kWarp;
  if (i >= a.patterns() * (plan.tiles + 1)) return;
  const Cut cut = tile_border(a, plan, i / (plan.tiles + 1), i % (plan.tiles + 1));
  if (lane_id() == 0) cuts[i] = cut;
}

// For each group, the combined parts that earlier groups of the block hold of its `first_row`. On return the
// last group's `tail` is the whole block's part of its `last_row`. `scratch` must be free to overwrite.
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

// A tile holds rows or entries, so one buffer serves both: the entries first, then the rows' ends.
template <typename Lanes>
ATEN_CSR_HOST_DEVICE int staging_bytes(const MmPlan& plan) {
  const int most_entries = plan.tile + plan.row_weight + kStepEntries;
  return round_up(most_entries * sizeof(typename Lanes::Entry) + sizeof(int), kPackBytes);
}

#ifndef MERGE_BLOCKS
#define MERGE_BLOCKS 4
#endif
#ifndef SINGLE_BLOCKS
#define SINGLE_BLOCKS 6
#endif
#ifndef STAGE_BATCH
#define STAGE_BATCH 4
#endif

template <typename Lanes>
__global__ void __launch_bounds__(kThreads,
                                  resident_blocks(Lanes::kColumns == 1                ? SINGLE_BLOCKS
                                                  : sizeof(typename Lanes::State) > 4 ? 2
                                                                                      : MERGE_BLOCKS))
    multiply_tiles(const TypedProduct<typename Lanes::T> p, const MmPlan plan,
                   const MergeBuffers<typename Lanes::State> buffers) {
  using Partial = typename Lanes::Partial;
  using Entry = typename Lanes::Entry;
  extern __shared__ uint4 shared[];
  __shared__ Cut borders[2];
  const int group_log2 = Lanes::kColumns == 1 ? 0 : plan.group_log2, weight = plan.row_weight;
  // All tiles of a slab run before the next slab, so that its columns of `b` stay in L2.
  const unsigned tiles = plan.tiles, slabs = plan.slabs;
  const int64_t tile = blockIdx.x % tiles, slab = blockIdx.x / tiles % slabs,
                matrix = blockIdx.x / tiles / slabs;
  const Lanes lanes(p, matrix, slab, group_log2);

  await_leader();
  release_follower();
  const Cut* cuts = borders;
  if (buffers.cuts != nullptr) {
    cuts = buffers.cuts + (p.a.patterns() == 1 ? 0 : matrix) * (plan.tiles + 1) + tile;
  } else {
    if (warp_id() < 2) {
      const Cut cut = tile_border(p.a, plan, matrix, tile + warp_id());
      if (lane_id() == 0) borders[warp_id()] = cut;
    }
    __syncthreads();
  }
  const Cut begin = cuts[0], end = cuts[1];
  // The tile may begin partway through the weight of a row's end.
  const int64_t lead = tile * plan.tile - (begin.entry + weight * begin.row);
  if (!in_range(lead, weight) || begin.entry < 0 || end.entry < begin.entry || end.entry > p.a.nnz ||
      end.row < begin.row ||
      (end.entry - begin.entry) + (end.row - begin.row) * weight > plan.tile + weight) {
    return assert_indices(false);
  }
  const int rows = end.row - begin.row, count = end.entry - begin.entry;
  auto* entries = reinterpret_cast<Entry*>(shared);
  int* ends = reinterpret_cast<int*>(entries + count + kStepEntries);

  bool valid = true;
  for (int r = threadIdx.x; r < rows; r += kThreads) {
    const Span span = row_span(p.a, matrix, begin.row + r, valid);
    valid &= begin.entry <= span.end && span.end <= end.entry;
    ends[r] = span.end - begin.entry;
    if (r == 0 && slab == 0) {
      buffers.seams[matrix * tiles + tile] = {begin.row, (span.begin + weight * begin.row) / plan.tile};
    }
  }
  if (threadIdx.x == 0) {
    ends[rows] = count;
    if (rows == 0 && slab == 0) buffers.seams[matrix * tiles + tile] = {-1, 0};
  }
  for (int base = threadIdx.x; base < count; base += STAGE_BATCH * kThreads) {
    stage_entries<STAGE_BATCH>(p, lanes, begin.entry, count, base, kThreads, valid,
                               [&](int i, const Entry& entry) { entries[i] = entry; });
  }
  if (!__syncthreads_and(valid)) return assert_indices(valid);

  const int from = lead + (threadIdx.x >> group_log2) * plan.share, to = from + plan.share;
  const int first_row = first_past(0, rows, [&](int r) { return ends[r] + weight * (r + 1) > from; });
  int row = first_row, entry = smaller(from - weight * row, ends[row]);
  Partial head = Partial::identity(), partial = head;
  while (true) {
    const int row_end = ends[row], room = to - weight * row, stop = smaller(row_end, room);
    const int size = smaller(stop - entry, kStepEntries);
    lanes.add(p, partial, entries + entry, size, begin.entry + entry);
    entry += size;
    if (entry < stop) continue;
    if (row == rows || row_end + weight > room) break;
    if (row == first_row) {
      head = partial;
    } else {
      lanes.write(p, begin.row + row, partial);
    }
    partial = Partial::identity();
    ++row;
  }

  auto* scratch = reinterpret_cast<Partial*>(shared + staging_bytes<Lanes>(plan) / kPackBytes);
  head.merge(carry_across_groups(partial, first_row, row, group_log2, scratch));
  const int64_t saved = (matrix * tiles + tile) * p.n;
  if (row > first_row && first_row > 0) lanes.write(p, begin.row + first_row, head);
  if (row > first_row && first_row == 0) lanes.save(buffers.heads + saved, head);
  if (threadIdx.x >= kThreads - (1 << group_log2)) lanes.save(buffers.tails + saved, partial);
}

// A warp finishes up to 32 columns of one seam's row. With fewer columns, the spare lanes split the tiles.
template <typename Reducer>
__global__ void __launch_bounds__(kThreads)
    close_seams(const TypedProduct<typename Reducer::Element> p, int64_t tiles, int columns_log2,
                const MergeBuffers<typename Reducer::State> buffers) {
  using T = typename Reducer::Element;
  using State = typename Reducer::State;
  constexpr int kUnroll = 8;
  const int64_t warp = grid_thread() / kWarp, strips = ceil_div(p.n, kWarp), flat_tile = warp / strips;
  const int64_t col = warp % strips * kWarp + (lane_id() & ((1 << columns_log2) - 1));
  const int64_t matrix = flat_tile / tiles, tile = flat_tile % tiles;
  await_leader();
  if (matrix >= p.a.batch) return;
  const Seam seam = buffers.seams[flat_tile];
  if (seam.row < 0) return;

  const int part = lane_id() >> columns_log2, parts = kWarp >> columns_log2;
  State total[1] = {Reducer::identity()};
  if (col < p.n) {
    if (part == 0) total[0] = buffers.heads[flat_tile * p.n + col];
    const State* tails = buffers.tails + matrix * tiles * p.n + col;
    for (int64_t base = seam.first_tile + part; base < tile; base += kUnroll * parts) {
      State loaded[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        loaded[u] = base + u * parts < tile ? tails[(base + u * parts) * p.n] : Reducer::identity();
      }
#pragma unroll
      for (int u = 1; u < kUnroll; ++u) loaded[0] = Reducer::merge(loaded[0], loaded[u]);
      total[0] = Reducer::merge(total[0], loaded[0]);
    }
  }
  for (int distance = 1 << columns_log2; distance < kWarp; distance *= 2) {
    total[0] = Reducer::merge(total[0], shuffle(total[0], lane_id() ^ distance));
  }
  if (part > 0 || col >= p.n) return;
  T result[1];
  Reducer::finish(p, matrix, seam.row, col, 1, 1, total, result);
  *p.out.template at<T>(matrix, seam.row, col) = result[0];
}

template <typename Lanes>
void launch_merge(const Product& product, const MmPlan& plan, void* workspace, const Queue& queue) {
  using State = typename Lanes::State;
  const TypedProduct<typename Lanes::T> p(product);
  const MergeWorkspace layout = mm_workspace(p, plan);
  const auto part = [&](size_t offset) -> void* { return static_cast<char*>(workspace) + offset; };
  auto* cuts = plan.cuts_first ? static_cast<Cut*>(part(layout.cuts)) : nullptr;
  const MergeBuffers<State> buffers{cuts, static_cast<Seam*>(part(layout.seams)),
                                    static_cast<State*>(part(layout.heads)),
                                    static_cast<State*>(part(layout.tails))};
  const int64_t blocks = p.a.batch * plan.slabs * plan.tiles;
  const size_t shared_bytes =
      staging_bytes<Lanes>(plan) + (kThreads / kWarp << plan.group_log2) * sizeof(typename Lanes::Partial);
  if (plan.cuts_first) {
    const int64_t warps = p.a.patterns() * (plan.tiles + 1);
    find_borders<<<grid_size(ceil_div(warps * kWarp, kThreads)), kThreads, 0, queue.stream>>>(p.a, plan,
                                                                                              cuts);
    launch_follower<multiply_tiles<Lanes>>(blocks, shared_bytes, queue, p, plan, buffers);
  } else {
    multiply_tiles<Lanes><<<grid_size(blocks), kThreads, shared_bytes, queue.stream>>>(p, plan, buffers);
  }
  const int64_t warps = p.a.batch * plan.tiles * ceil_div(p.n, kWarp);
  launch_follower<close_seams<typename Lanes::Reducer>>(ceil_div(warps * kWarp, kThreads), 0, queue, p,
                                                        plan.tiles, ceil_log2(std::min<int64_t>(p.n, kWarp)),
                                                        buffers);
}

}  // namespace aten_csr::kernels
