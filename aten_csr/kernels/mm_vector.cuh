// The Merge kernel for a vector `b`. Scattered loads from `b` are the bottleneck, so the work is laid out for
// L1: a multiprocessor runs one block, whose warps take neighbouring tiles and do not wait for each other.
#pragma once

#include "aten_csr/kernels/mm_lanes.cuh"
#include "aten_csr/kernels/mm_tiles.cuh"

namespace aten_csr::kernels {

// A warp takes a chunk of its tile at a time: up to this many entries and rows.
constexpr int kChunkLength = kVectorEntries * kWarp;
constexpr int kRowRounds = 4;

// A lane's entries of a chunk, 32 apart. Those past the chunk's end read as column 0.
template <typename T, typename Index>
struct ChunkEntries {
  Index cols[kVectorEntries];
  T values[kVectorEntries];

  __device__ __forceinline__ void load(const Index* own_cols, const T* own_values, int count) {
    const auto load_while = [&](auto exists) {
#pragma unroll
      for (int u = 0; u < kVectorEntries; ++u) cols[u] = exists(u) ? load_streaming(own_cols + u * kWarp) : 0;
#pragma unroll
      for (int u = 0; u < kVectorEntries; ++u)
        values[u] = exists(u) ? load_streaming(own_values + u * kWarp) : T{};
    };
    if (count == kChunkLength) return load_while([](int) { return true; });
    load_while([left = count - lane_id()](int u) { return u * kWarp < left; });
  }

  __device__ __forceinline__ bool is_within(uint32_t size) const {
    uint32_t high_bits = 0, largest = 0;
#pragma unroll
    for (const int64_t col : cols) {
      high_bits |= static_cast<uint64_t>(col) >> 32;
      largest = max(largest, static_cast<uint32_t>(col));
    }
    return high_bits == 0 && largest < size;
  }
};

template <typename A>
struct alignas(kPackBytes) ChunkSums {
  A sums[kChunkLength];
  uint8_t ends_row[kChunkLength];
};

template <typename A>
__device__ __forceinline__ A warp_sum(A value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// A segmented inclusive scan of the chunk's products, with one segment for each row.
template <typename A>
__device__ __forceinline__ void scan_rows(ChunkSums<A>& chunk) {
  struct alignas(kPackBytes) Run {
    A terms[kVectorEntries];
  };
  static_assert(kVectorEntries == sizeof(uint64_t));
  const int lane = lane_id();
  __syncwarp();
  Run run = reinterpret_cast<const Run*>(chunk.sums)[lane];
  const uint64_t flags = reinterpret_cast<const uint64_t*>(chunk.ends_row)[lane];
  const auto ends_at = [&](int i) { return (flags >> 8 * i & 1) != 0; };
  A open = 0;
#pragma unroll
  for (int i = 0; i < kVectorEntries; ++i) open = ends_at(i) ? 0 : open + run.terms[i];
  // The distance to the lane in which this lane's unfinished row began.
  const int reach = smaller(lane, __clz(__ballot_sync(kAllLanes, flags != 0) << (kWarp - 1 - lane)));
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const A other = __shfl_up_sync(kAllLanes, open, distance);
    if (distance <= reach) open += other;
  }
  A sum = __shfl_up_sync(kAllLanes, open, 1);
  if (lane == 0) sum = 0;
#pragma unroll
  for (int i = 0; i < kVectorEntries; ++i) {
    run.terms[i] += sum;
    sum = ends_at(i) ? 0 : run.terms[i];
  }
  reinterpret_cast<Run*>(chunk.sums)[lane] = run;
  __syncwarp();
}

// The state of a warp as it works through one tile.
template <typename T>
struct VectorWalk {
  using A = Acc<T>;

  const TypedProduct<T>& p;
  const SingleLanes<T> lanes;
  const MergeTile tile;
  A* head;
  int row = 0, entry = 0;
  A carry = 0;  // Summed over the lanes, the part of `row` before `entry`.
  bool valid = true;

  // The unchecked end of the tile's row `r`.
  __device__ __forceinline__ int64_t load_end(int r) const {
    return r < tile.rows ? p.a.crow_of(lanes.matrix)[tile.begin.row + r + 1] : 0;
  }

  // That end counted from the tile's first entry: -1 if it is malformed, and INT32_MAX if the row does not
  // end in the tile.
  __device__ __forceinline__ int local_end(int r, int64_t end) const {
    if (r >= tile.rows) return INT32_MAX;
    return in_range(end - tile.begin.entry, tile.entries + 1) ? end - tile.begin.entry : -1;
  }

  __device__ __forceinline__ void write(int r, A sum) const {
    if (r == 0) {
      *head = sum;
    } else {
      lanes.write(p, tile.begin.row + r, {{sum}});
    }
  }

  // Long rows are summed straight from the registers.
  __device__ __forceinline__ void sum_few_rows(const A (&products)[kVectorEntries], int count, int own_end,
                                               int rows) {
    int begin = 0;
    for (int r = 0;; ++r) {
      const int end = r < rows ? shuffle(own_end, r) - entry : count;
#pragma unroll
      for (int u = 0; u < kVectorEntries; ++u) {
        if (static_cast<unsigned>(u * kWarp + lane_id() - begin) < static_cast<unsigned>(end - begin))
          carry += products[u];
      }
      if (r == rows) break;
      const A sum = warp_sum(carry);
      if (lane_id() == 0) write(row + r, sum);
      carry = 0;
      begin = end;
    }
    row += rows;
    entry += count;
  }

  // Short rows go through a segmented scan, so that the cost of an entry does not depend on the row lengths.
  __device__ __forceinline__ void sum_many_rows(const A (&products)[kVectorEntries], int count, int end,
                                                ChunkSums<A>& chunk) {
    const int lane = lane_id();
    __syncwarp();
    reinterpret_cast<uint64_t*>(chunk.ends_row)[lane] = 0;
#pragma unroll
    for (int u = 0; u < kVectorEntries; ++u) chunk.sums[u * kWarp + lane] = products[u];
    __syncwarp();
    int last_entries[kRowRounds], rows = 0, previous = entry;  // A last entry is -1 for an empty row.
#pragma unroll
    for (int round = 0; round < kRowRounds; ++round) {
      if (rows < round * kWarp) continue;
      if (round > 0) end = local_end(row + rows + lane, load_end(row + rows + lane));
      const int begin = checked_begin(end, previous);
      if (!valid) return;
      const bool is_done = end <= entry + count;
      last_entries[round] = is_done && begin < end ? end - entry - 1 : -1;
      if (last_entries[round] >= 0) chunk.ends_row[last_entries[round]] = 1;
      rows += __popc(__ballot_sync(kAllLanes, is_done));
      previous = shuffle(end, kWarp - 1);
    }
    scan_rows(chunk);
    const A earlier = warp_sum(carry);
#pragma unroll
    for (int round = 0; round < kRowRounds; ++round) {
      const int r = round * kWarp + lane;
      if (r >= rows) continue;
      write(row + r,
            (r == 0 ? earlier : 0) + (last_entries[round] < 0 ? 0 : chunk.sums[last_entries[round]]));
    }
    // With more rows than a chunk holds, the entries after the last one's end are read again.
    const bool is_full = rows == kRowRounds * kWarp;
    carry = lane > 0 || is_full || count == 0 || chunk.ends_row[count - 1] ? 0 : chunk.sums[count - 1];
    row += rows;
    entry = is_full ? previous : entry + count;
  }

  // The begin of the row whose end this lane holds. The whole warp agrees on `valid` afterwards.
  __device__ __forceinline__ int checked_begin(int end, int first_begin) {
    const int before = __shfl_up_sync(kAllLanes, end, 1), begin = lane_id() == 0 ? first_begin : before;
    valid = __all_sync(kAllLanes, valid && begin <= end);
    return begin;
  }

  // Chunks after the first start on a cache line.
  __device__ __forceinline__ int count_from(int first) const {
    return smaller<int>(tile.entries - first, kChunkLength - ((tile.begin.entry + first) & (kWarp - 1)));
  }

  // Each chunk is loaded while the one before is summed.
  template <typename Index>
  __device__ __forceinline__ void run(const Index* all_cols, ChunkSums<A>& chunk) {
    constexpr int kFewRows = 2;
    const Index* cols = all_cols + tile.begin.entry + lane_id();
    const T* values = p.a.template values_of<T>(lanes.matrix) + tile.begin.entry + lane_id();
    const Index* ends =
        static_cast<const Index*>(p.a.crow_of(lanes.matrix).data) + tile.begin.row + 1 + lane_id();
    const auto end_from = [&](int r) { return r + lane_id() < tile.rows ? ends[r] : 0; };
    ChunkEntries<T, Index> loaded;
    Index loaded_end = 0;
    int next_entry = 0, next_row = -1;
    bool is_ahead = false;
    while (row < tile.rows || entry < tile.entries) {
      const int count = count_from(entry);
      const bool is_on_course = entry == next_entry;
      if (row != next_row) loaded_end = end_from(row);
      if (!(is_ahead && is_on_course)) loaded.load(cols + entry, values + entry, count);
      valid = __all_sync(kAllLanes, loaded.is_within(p.a.cols));
      if (!valid) return;
      A products[kVectorEntries];  // Those past `count` enter no row's sum.
#pragma unroll
      for (int u = 0; u < kVectorEntries; ++u) products[u] = lanes.stage(p, loaded.cols[u], loaded.values[u]);
      const int end = local_end(row + lane_id(), loaded_end);
      checked_begin(end, entry);
      if (!valid) return;
      const int rows = __popc(__ballot_sync(kAllLanes, end <= entry + count));

      next_entry = entry + count;
      next_row = row + rows;
      loaded_end = end_from(next_row);
      // A chunk with too many rows ends early, which wastes the prefetch. The next one probably will too.
      is_ahead = is_on_course;
      if (is_ahead) loaded.load(cols + next_entry, values + next_entry, count_from(next_entry));
      rows <= kFewRows ? sum_few_rows(products, count, end, rows)
                       : sum_many_rows(products, count, end, chunk);
      if (!valid) return;
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(vector_warps(sizeof(T)) * kWarp, 1)
    multiply_vector(const __grid_constant__ TypedProduct<T> p, const MmLaunch config,
                    const MergeBuffers<Acc<T>> buffers) {
  constexpr int kTiles = vector_warps(sizeof(T)) - 1;  // The last warp only finds where the block ends.
  __shared__ ChunkSums<Acc<T>> chunks[kTiles];
  __shared__ Cut cuts[kTiles + 1];
  trigger_dependent_launch();
  const int64_t flat = int64_t{blockIdx.x} * kTiles + warp_id(), matrix = flat / config.tiles,
                index = flat % config.tiles;
  if (matrix < p.a.batch) {
    const Cut cut = tile_border(p.a, config, matrix, index);
    if (lane_id() == 0) cuts[warp_id()] = cut;
  }
  __syncthreads();
  if (matrix >= p.a.batch || warp_id() == kTiles) return;
  const Cut end = index + 1 == config.tiles ? Cut{p.a.rows, p.a.nnz} : cuts[warp_id() + 1];
  const MergeTile tile = tile_between(p.a, config, index, cuts[warp_id()], end);
  if (!tile.valid) return refuse_tile(buffers.seams + flat);

  VectorWalk<T> walk{p, {p, matrix, 0, 0}, tile, buffers.heads + flat};
  p.a.col_of(matrix).visit([&](auto* cols) { walk.run(cols, chunks[warp_id()]); });
  const Acc<T> tail = warp_sum(walk.carry);
  if (lane_id() > 0) return;
  buffers.tails[flat] = tail;
  buffers.seams[flat] = seam_of(p.a, config, matrix, tile, p.a.crow_of(matrix)[tile.begin.row], walk.valid);
  assert_indices(walk.valid);
}

template <typename T>
void launch_vector(const Product& product, const MmLaunch& config, void* workspace, const Queue& queue) {
  constexpr int kWarps = vector_warps(sizeof(T));
  const TypedProduct<T> p(product);
  const auto buffers = merge_buffers<Acc<T>>(p, config, workspace);
  const unsigned blocks = grid_size(ceil_div(p.a.batch * config.tiles, kWarps - 1));
  multiply_vector<<<blocks, kWarps * kWarp, 0, queue.stream>>>(p, config, buffers);
  launch_close_seams<Summing<T>>(p, config, buffers, queue);
}

}  // namespace aten_csr::kernels
