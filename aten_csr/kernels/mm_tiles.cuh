// The product by merge path: every block gets a tile with the same count of rows plus entries, however the
// entries fall. This is what surrounds the tiles' kernels: the cuts, and the rows that they split, whose
// parts are combined in a fixed order.
#pragma once

#include "aten_csr/kernels/balance.cuh"
#include "aten_csr/kernels/mm_reduce.cuh"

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

// `rows` rows end in the tile. It may begin `lead` into the weight of the first one's end.
struct MergeTile {
  Cut begin;
  int rows, entries, lead;
  bool valid;
};

// The whole block calls it, once.
__device__ __forceinline__ MergeTile open_tile(const Csr& a, const MmPlan& plan, const Cut* all_cuts,
                                               int64_t matrix, int64_t tile) {
  __shared__ Cut borders[2];
  await_leader();
  release_follower();
  Cut begin, end;
  if (all_cuts != nullptr) {
    const Cut* cuts = all_cuts + (a.patterns() == 1 ? 0 : matrix * (plan.tiles + 1)) + tile;
    begin = cuts[0], end = cuts[1];
  } else {
    if (warp_id() < 2) {
      const Cut cut = tile_border(a, plan, matrix, tile + warp_id());
      if (lane_id() == 0) borders[warp_id()] = cut;
    }
    __syncthreads();
    begin = borders[0], end = borders[1];
  }
  const int weight = plan.row_weight;
  const int64_t rows = end.row - begin.row, entries = end.entry - begin.entry;
  const int64_t lead = tile * plan.tile - (begin.entry + weight * begin.row);
  const bool valid = in_range(lead, weight) && (begin.entry | rows | entries) >= 0 && end.entry <= a.nnz &&
                     entries + rows * weight <= plan.tile + weight;
  return {begin, static_cast<int>(rows), static_cast<int>(entries), static_cast<int>(lead), valid};
}

// The unchecked entries of the tile's row `r`, if it ends in the tile.
__device__ __forceinline__ Span load_row(const Csr& a, int64_t matrix, const MergeTile& tile, int r) {
  Span span{};
  if (r < tile.rows)
    (a.crow_of(matrix) + tile.begin.row).visit([&](auto* crow) { span = {crow[r], crow[r + 1]}; });
  return span;
}

// Checks the tile's rows, and calls take(r, begin, end) for each, with its entries counted from the tile's
// first. `loaded` is load_row(threadIdx.x), which the caller starts early. Records the seam unless it is
// null.
template <typename Take>
__device__ __forceinline__ void list_rows(const Csr& a, const MmPlan& plan, int64_t matrix,
                                          const MergeTile& tile, Span loaded, Seam* seam, bool& valid,
                                          Take take) {
  if (threadIdx.x == 0 && seam != nullptr) {
    valid &= tile.rows == 0 || (tile.begin.row == 0 ? loaded.begin == 0 : loaded.begin >= 0);
    const int64_t start = larger<int64_t>(loaded.begin, 0) + plan.row_weight * tile.begin.row;
    *seam = {tile.rows == 0 ? -1 : tile.begin.row, start / plan.tile};
  }
#pragma unroll 1
  for (int r = threadIdx.x; r < tile.rows; r += kThreads) {
    if (r >= kThreads) loaded = load_row(a, matrix, tile, r);
    const int64_t end = loaded.end - tile.begin.entry;
    const bool fits = loaded.begin <= loaded.end && in_range(end, tile.entries + 1) &&
                      (tile.begin.row + r + 1 < a.rows || loaded.end == a.nnz);
    valid &= fits;
    if (fits)
      take(r, r == 0 ? 0 : larger<int64_t>(loaded.begin - tile.begin.entry, 0), static_cast<int>(end));
  }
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

// Runs kKernel(product, plan, buffers) over the tiles, between the search for cuts and the closing of seams.
template <auto kKernel, typename Reducer>
void launch_tiles(const Product& product, const MmPlan& plan, size_t shared_bytes, void* workspace,
                  const Queue& queue) {
  using State = typename Reducer::State;
  const TypedProduct<typename Reducer::Element> p(product);
  const MergeWorkspace layout = mm_workspace(p, plan);
  const auto part = [&](size_t offset) -> void* { return static_cast<char*>(workspace) + offset; };
  auto* cuts = plan.cuts_first ? static_cast<Cut*>(part(layout.cuts)) : nullptr;
  const MergeBuffers<State> buffers{cuts, static_cast<Seam*>(part(layout.seams)),
                                    static_cast<State*>(part(layout.heads)),
                                    static_cast<State*>(part(layout.tails))};
  const int64_t blocks = p.a.batch * plan.slabs * plan.tiles;
  if (plan.cuts_first) {
    const int64_t warps = p.a.patterns() * (plan.tiles + 1);
    find_borders<<<grid_size(ceil_div(warps * kWarp, kThreads)), kThreads, 0, queue.stream>>>(p.a, plan,
                                                                                              cuts);
    launch_follower<kKernel>(blocks, shared_bytes, queue, p, plan, buffers);
  } else {
    kKernel<<<grid_size(blocks), kThreads, shared_bytes, queue.stream>>>(p, plan, buffers);
  }
  const int64_t warps = p.a.batch * plan.tiles * ceil_div(p.n, kWarp);
  launch_follower<close_seams<Reducer>>(ceil_div(warps * kWarp, kThreads), 0, queue, p, plan.tiles,
                                        ceil_log2(std::min<int64_t>(p.n, kWarp)), buffers);
}

}  // namespace aten_csr::kernels
