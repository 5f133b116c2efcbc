// What the Merge kernels for matrices and vectors share: finding the borders of tiles, which are equal
// lengths of the merge path, and the fix-up kernel, which combines the parts of rows that span tiles in a
// fixed order.
#pragma once

#include "aten_csr/kernels/balance.cuh"
#include "aten_csr/kernels/mm_choice.cuh"
#include "aten_csr/kernels/mm_reduce.cuh"

namespace aten_csr::kernels {

// A row that may span tiles: the first row that ends in a tile (or -1), and the tile in which it began.
struct Seam {
  int64_t row = -1, first_tile = 0;
};

template <typename State>
struct MergeBuffers {
  Cut* cuts;  // Null if each tile searches for its own.
  Seam* seams;
  State *heads, *tails;  // [tiles, n]: a tile's part of its seam's row, and of the row that it leaves open.
};

__device__ __forceinline__ Cut tile_border(const Csr& a, const MmLaunch& config, int64_t matrix,
                                           int64_t tile) {
  if (tile == 0) return {0, 0};
  return tile == config.tiles ? Cut{a.rows, a.nnz} : find_cut(a, matrix, kRowWeight, tile * config.tile);
}

// `rows` rows end in the tile. A row's end is longer than 1 on the merge path, so the tile may begin `lead`
// steps into one.
struct MergeTile {
  Cut begin;
  int rows, entries, lead;
  bool valid;
};

__device__ __forceinline__ MergeTile tile_between(const Csr& a, const MmLaunch& config, int64_t index,
                                                  Cut begin, Cut end) {
  const int64_t rows = end.row - begin.row, entries = end.entry - begin.entry;
  const int64_t lead = index * config.tile - (begin.entry + kRowWeight * begin.row);
  const bool valid = in_range(lead, kRowWeight) && (begin.entry | rows | entries) >= 0 &&
                     end.entry <= a.nnz && entries + rows * kRowWeight <= config.tile + kRowWeight;
  return {begin, static_cast<int>(rows), static_cast<int>(entries), static_cast<int>(lead), valid};
}

// Leaves an empty seam, since `close_seams` may already have started.
__device__ __forceinline__ void refuse_tile(Seam* seam) {
  if (seam != nullptr) *seam = Seam{};
  assert_indices(false);
}

// `row_begin` is the first entry of the tile's first row. Also checks the two ends of `crow`; the tiles'
// kernels check that it rises in between.
__device__ __forceinline__ Seam seam_of(const Csr& a, const MmLaunch& config, int64_t matrix,
                                        const MergeTile& tile, int64_t row_begin, bool& valid) {
  if (tile.rows == 0) return {};
  valid &= tile.begin.row == 0 ? row_begin == 0 : row_begin >= 0;
  if (tile.begin.row + tile.rows == a.rows) valid &= a.crow_of(matrix)[a.rows] == a.nnz;
  return {tile.begin.row, (larger<int64_t>(row_begin, 0) + kRowWeight * tile.begin.row) / config.tile};
}

// Merges `count` states that lie `stride` apart. A hub has hundreds, so many are loaded at once.
template <typename Reducer, typename State = typename Reducer::State>
__device__ __forceinline__ State merge_run(State total, const State* states, int64_t count, int64_t stride) {
  constexpr int kRunBytes = 96, kUnroll = kRunBytes / sizeof(State);
#pragma unroll 1
  for (; count > 2; count -= kUnroll) {
    State loaded[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u, states += stride) loaded[u] = u < count ? *states : Reducer::identity();
#pragma unroll
    for (int u = 1; u < kUnroll; ++u) loaded[0] = Reducer::merge(loaded[0], loaded[u]);
    total = Reducer::merge(total, loaded[0]);
  }
#pragma unroll 1
  for (; count > 0; --count, states += stride) total = Reducer::merge(total, *states);
  return total;
}

// A warp finishes up to 32 columns of one seam's row. With fewer columns, the spare lanes split the tiles.
template <typename Reducer>
__global__ void __launch_bounds__(kThreads)
    close_seams(const TypedProduct<typename Reducer::Element> p, const MmLaunch config, int columns_log2,
                const MergeBuffers<typename Reducer::State> buffers) {
  using T = typename Reducer::Element;
  using State = typename Reducer::State;
  if (should_skip(p.a, config)) return exit_skipped();
  wait_for_primary();
  const unsigned strips = ceil_div(p.n, kWarp), tiles = config.tiles, warps = p.a.batch * tiles * strips;
  const int part = lane_id() >> columns_log2, parts_log2 = ceil_log2(kWarp) - columns_log2,
            parts = 1 << parts_log2;
#pragma unroll 1
  for (unsigned warp = grid_thread() / kWarp; warp < warps; warp += grid_threads() / kWarp) {
    const unsigned flat_tile = warp / strips, matrix = flat_tile / tiles, tile = flat_tile - matrix * tiles;
    const int64_t col = int64_t{warp - flat_tile * strips} * kWarp + (lane_id() & ((1 << columns_log2) - 1));
    const Seam seam = buffers.seams[flat_tile];
    if (seam.row < 0) continue;
    State total[1] = {Reducer::identity()};
    if (col < p.n) {
      if (part == 0) total[0] = buffers.heads[flat_tile * p.n + col];
      const int64_t first = seam.first_tile + part;
      total[0] = merge_run<Reducer>(total[0], buffers.tails + (matrix * tiles + first) * p.n + col,
                                    (tile - first + parts - 1) >> parts_log2, parts * p.n);
    }
    for (int distance = 1 << columns_log2; distance < kWarp; distance *= 2) {
      total[0] = Reducer::merge(total[0], shuffle(total[0], lane_id() ^ distance));
    }
    if (part > 0 || col >= p.n) continue;
    T result[1];
    Reducer::finish(p, matrix, seam.row, col, 1, 1, total, result);
    *p.out.template at<T>(matrix, seam.row, col) = result[0];
  }
}

template <typename State>
MergeBuffers<State> merge_buffers(const Product& p, const MmLaunch& config, void* workspace) {
  const MergeWorkspace layout = mm_workspace(p, config);
  const auto part = [&](size_t offset) -> void* { return static_cast<char*>(workspace) + offset; };
  return {config.cuts_first ? static_cast<Cut*>(part(layout.cuts)) : nullptr,
          static_cast<Seam*>(part(layout.seams)), static_cast<State*>(part(layout.heads)),
          static_cast<State*>(part(layout.tails))};
}

template <typename Reducer>
void launch_close_seams(const TypedProduct<typename Reducer::Element>& p, const MmLaunch& config,
                        const MergeBuffers<typename Reducer::State>& buffers, const Queue& queue) {
  if (cudaPeekAtLastError() != cudaSuccess) return;  // No seam was written.
  const int64_t warps = p.a.batch * config.tiles * ceil_div(p.n, kWarp);
  launch_dependent<close_seams<Reducer>>(striding_grid(int64_t{grid_size(warps)} * kWarp, queue), 0, queue, p,
                                         config, ceil_log2(std::min<int64_t>(p.n, kWarp)), buffers);
}

}  // namespace aten_csr::kernels
