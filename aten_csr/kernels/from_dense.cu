// A block counts the non-zeros of a tile of the input, and stashes them if they are few. Once the result has
// been allocated they are copied into it, and only the tiles that had too many are read again.
#include <cub/block/block_scan.cuh>

#include "aten_csr/kernels/device.cuh"
#include "aten_csr/kernels/from_dense.h"

namespace aten_csr::kernels {
namespace {

constexpr int kWordBits = 32;  // A thread holds a bit for each of so many consecutive elements.
constexpr int kTile = kThreads * kWordBits;

// The workspace, with tiles numbered through the whole batch.
struct Stash {
  int64_t tiles_per_matrix, tiles;
  int capacity;         // Non-zeros for each tile.
  void* values;         // [tiles, capacity]
  uint16_t* positions;  // [tiles, capacity], within the tile.
  int64_t* starts;      // [tiles], the non-zeros before each tile.
  uint16_t* counts;     // [tiles]
  uint16_t* row_ranks;  // [batch, rows], the non-zeros before a row in the tile where it begins.
  size_t bytes = 0;

  Stash(const DenseScan& scan, void* workspace) {
    const int item_bytes = element_bytes(scan.dtype);
    const int64_t elements = scan.rows * scan.cols;
    tiles_per_matrix = ceil_div(elements + kPackBytes / item_bytes - 1, kTile);
    tiles = scan.batch * tiles_per_matrix;
    const int64_t slot_bytes = elements / tiles_per_matrix * std::min(item_bytes, 4) / 4;
    capacity = slot_bytes / (item_bytes + sizeof(uint16_t)) / kWarp * kWarp;
    const auto take = [&](int64_t size) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(workspace) + bytes;
      bytes += round_up(size, kPackBytes);
      return reinterpret_cast<void*>(address);
    };
    values = take(tiles * capacity * item_bytes);
    positions = static_cast<uint16_t*>(take(tiles * capacity * sizeof(uint16_t)));
    starts = static_cast<int64_t*>(take(tiles * sizeof(int64_t)));
    counts = static_cast<uint16_t*>(take(tiles * sizeof(uint16_t)));
    row_ranks = static_cast<uint16_t*>(take(scan.batch * scan.rows * sizeof(uint16_t)));
  }
};

constexpr int kMaxCapacity = kTile / 6;  // That of 4-byte elements.

// The bits that make an element non-zero: all but its signs. Comparing floats could flush subnormals.
uint64_t significant_bits(Dtype dtype) {
  switch (dtype) {
    case Dtype::E4M3:
    case Dtype::E5M2:
      return 0x7f;
    case Dtype::Half:
    case Dtype::BFloat16:
    case Dtype::ComplexHalf:
      return 0x7fff7fff;
    case Dtype::Float:
    case Dtype::ComplexFloat:
      return 0x7fffffff7fffffff;
    case Dtype::Double:
    case Dtype::ComplexDouble:
      return 0x7fffffffffffffff;
    default:
      return ~uint64_t{0};
  }
}

template <typename T>
__device__ __forceinline__ bool is_nonzero(T bits, uint64_t significant) {
  if constexpr (sizeof(T) == 16) {
    const auto parts = bit_cast<ulonglong2>(bits);
    return ((parts.x | parts.y) & significant) != 0;
  } else {
    return (bits & static_cast<T>(significant)) != 0;
  }
}

// kTile positions that start on a 16-byte border, and so may reach beyond their matrix at either end.
template <typename T>
struct ScanTile {
  int64_t matrix, first;  // `first` is the index of position 0 within the matrix.
  int begin, end;         // The positions that lie inside.
  const T* x;             // At position 0.

  __device__ ScanTile(const DenseScan& scan, const Stash& stash, unsigned index) {
    const int64_t elements = scan.rows * scan.cols;
    matrix = index / static_cast<unsigned>(stash.tiles_per_matrix);
    const T* data = static_cast<const T*>(scan.x) + matrix * elements;
    const int lead = reinterpret_cast<uintptr_t>(data) % kPackBytes / sizeof(T);
    first = (index - matrix * stash.tiles_per_matrix) * kTile - lead;
    begin = first < 0 ? lead : 0;
    end = smaller<int64_t>(kTile, elements - first);
    x = data + first;
  }

  // The rows that begin in the tile.
  __device__ Span rows(int64_t cols) const {
    return {ceil_div(first + begin, cols), ceil_div(first + end, cols)};
  }
};

// This thread's word of bits that tell the tile's non-zeros. Each warp fills its own part of `words`, and of
// `staged` if there is one.
template <typename T>
__device__ __forceinline__ uint32_t find_nonzeros(const ScanTile<T>& tile, uint64_t significant,
                                                  uint32_t* words, T* staged = nullptr) {
  constexpr int kSize = Pack<T>::kSize, kPacks = kWordBits / kSize, kAhead = std::min(kPacks, 8);
  constexpr int kBits = std::max(kSize, 8);  // Stored at once.
#pragma unroll 1
  for (int done = 0; done < kPacks; done += kAhead) {
    const int start = ((warp_id() * kPacks + done) * kWarp + lane_id()) * kSize;
    const auto is_inside = [&](int position) {
      return tile.begin <= position && position + kSize <= tile.end;
    };
    uint4 loaded[kAhead];
#pragma unroll
    for (int u = 0; u < kAhead; ++u) {
      const int position = start + u * kWarp * kSize;
      const auto* from = reinterpret_cast<const uint4*>(tile.x + position);
      loaded[u] = !is_inside(position) ? uint4{} : staged != nullptr ? __ldcs(from) : __ldg(from);
    }
#pragma unroll
    for (int u = 0; u < kAhead; ++u) {
      if (staged != nullptr) *reinterpret_cast<uint4*>(staged + start + u * kWarp * kSize) = loaded[u];
      const auto pack = bit_cast<Pack<T>>(loaded[u]);
      unsigned bits = 0;
#pragma unroll
      for (int k = 0; k < kSize; ++k) bits |= is_nonzero(pack.items[k], significant) << k;
#pragma unroll
      for (int lanes = 1; lanes * kSize < kBits; lanes *= 2) {
        bits |= __shfl_down_sync(kAllLanes, bits, lanes) << lanes * kSize;
      }
      if (lane_id() % (kBits / kSize) == 0) {
        reinterpret_cast<Bits<kBits / 8>*>(words)[start / kBits + u * kWarp * kSize / kBits] = bits;
      }
    }
  }
  __syncwarp();
  uint32_t word = words[threadIdx.x];
  if ((tile.begin | tile.end) % kSize != 0) {
    // The packs that lie only partly inside the matrix.
    const int start = threadIdx.x * kWordBits;
    const int end = smaller(start + kWordBits, tile.end);
#pragma unroll 1
    for (int position = larger(start, tile.begin); position < end; ++position) {
      if (position >= kSize && position < tile.end / kSize * kSize) continue;
      if (staged != nullptr) staged[position] = tile.x[position];
      word |= uint32_t{is_nonzero(tile.x[position], significant)} << (position - start);
    }
  }
  return word;
}

// `rank` counts the non-zeros of the threads before this one.
__device__ __forceinline__ void list_positions(uint32_t word, int rank, uint16_t* positions) {
  for (; word != 0; word &= word - 1) positions[rank++] = threadIdx.x * kWordBits + __ffs(word) - 1;
}

// The widest element whose tile is kept in shared memory, so that the input can stream past the caches. Most
// other GPUs would hold too few blocks of 32 KiB.
#if __CUDA_ARCH__ == 900
constexpr int kMaxStagedBytes = 4;
#else
constexpr int kMaxStagedBytes = 2;
#endif

using RankScan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

template <typename T>
__global__ void __launch_bounds__(kThreads, resident_blocks(5))
    count_kernel(const DenseScan scan, const Stash stash, uint64_t significant) {
  __shared__ RankScan::TempStorage storage;
  __shared__ uint32_t words[kThreads];
  __shared__ uint16_t ranks[kThreads], positions[kMaxCapacity];
  constexpr bool kIsStaged = sizeof(T) <= kMaxStagedBytes;
  __shared__ uint4 staging[kIsStaged ? kTile / Pack<T>::kSize : 1];
  T* staged = kIsStaged ? reinterpret_cast<T*>(staging) : nullptr;
  const ScanTile<T> tile(scan, stash, blockIdx.x);
  wait_for_primary();
  trigger_dependent_launch();
  const uint32_t word = find_nonzeros(tile, significant, words, staged);
  int rank, count;
  RankScan(storage).ExclusiveSum(__popc(word), rank, count);
  words[threadIdx.x] = word;
  ranks[threadIdx.x] = rank;
  if (threadIdx.x == 0) stash.counts[blockIdx.x] = count;
  if (count <= stash.capacity) {
    list_positions(word, rank, positions);
  } else {
    count = 0;
  }
  __syncthreads();
  const int64_t slot = int64_t{blockIdx.x} * stash.capacity;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kThreads) {
    static_cast<T*>(stash.values)[slot + i] = kIsStaged ? staged[positions[i]] : __ldg(tile.x + positions[i]);
    stash.positions[slot + i] = positions[i];
  }
  const Span rows = tile.rows(scan.cols);
  for (int64_t row = rows.begin + threadIdx.x; row < rows.end; row += kThreads) {
    const unsigned position = row * scan.cols - tile.first, w = position / kWordBits;
    stash.row_ranks[tile.matrix * scan.rows + row] =
        ranks[w] + __popc(words[w] & ((1u << position % kWordBits) - 1));
  }
}

constexpr int kCountsPerStep = kThreads * Pack<uint16_t>::kSize;

// Each block takes `run` tiles. It adds up all the counts before them itself, and so waits for no other.
__global__ void __launch_bounds__(kThreads)
    running_sum_kernel(const Stash stash, int64_t run, int64_t* totals) {
  constexpr int kItems = Pack<uint16_t>::kSize;
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  const int64_t begin = blockIdx.x * run, end = smaller(begin + run, stash.tiles);
  wait_for_primary();
  int64_t earlier = 0, before;
#pragma unroll 8
  for (int64_t i = threadIdx.x * kItems; i < begin; i += kCountsPerStep) {
    const uint4 bits = *reinterpret_cast<const uint4*>(stash.counts + i);
    const auto pack = bit_cast<Pack<uint16_t>>(bits);
    int sum = 0;
    for (const uint16_t count : pack.items) sum += count;
    earlier += sum;
  }
  Scan(storage).ExclusiveSum(earlier, earlier, before);
  for (int64_t base = begin; base < end; base += kCountsPerStep) {
    const int64_t first = base + threadIdx.x * kItems;
    int64_t counts[kItems], starts[kItems], total;
#pragma unroll
    for (int u = 0; u < kItems; ++u) counts[u] = first + u < end ? stash.counts[first + u] : 0;
    __syncthreads();
    Scan(storage).ExclusiveSum(counts, starts, total);
#pragma unroll
    for (int u = 0; u < kItems; ++u) {
      if (first + u >= end) break;
      stash.starts[first + u] = before + starts[u];
      const unsigned after = first + u + 1, per_matrix = stash.tiles_per_matrix;
      if (after % per_matrix == 0) totals[after / per_matrix - 1] = before + starts[u] + counts[u];
    }
    before += total;
  }
}

template <typename T, typename Index>
struct Result {
  int64_t nnz;
  Index *crow, *col;
  T* values;
};

// Some threads of a block that share a tile's work.
struct Team {
  int member, size;
};

constexpr int kUnroll = 8;

// Calls write(i, read(i)) for each i below `count`. Reads run ahead of writes.
template <typename Read, typename Write>
__device__ __forceinline__ void transfer(Team team, int count, Read read, Write write) {
  constexpr int kAhead = sizeof(read(0)) > 8 ? kUnroll / 2 : kUnroll;
#pragma unroll 1
  for (int base = team.member; base < count; base += kAhead * team.size) {
    decltype(read(0)) items[kAhead];
#pragma unroll
    for (int u = 0; u < kAhead; ++u) {
      if (base + u * team.size < count) items[u] = read(base + u * team.size);
    }
#pragma unroll
    for (int u = 0; u < kAhead; ++u) {
      if (base + u * team.size < count) write(base + u * team.size, items[u]);
    }
  }
}

template <typename T>
struct Nonzero {
  T value;
  unsigned position;
};

// Writes the tile's `count` entries from `start` on. read(i) is the i-th Nonzero.
template <typename T, typename Index, typename Read>
__device__ __forceinline__ void write_entries(const DenseScan& scan, const ScanTile<T>& tile,
                                              const Result<T, Index>& result, int64_t start, int count,
                                              Team team, Read read) {
  const int64_t first_col = tile.first < 0 ? tile.first : tile.first % scan.cols;
  // After its first row, a tile's columns need only 32-bit arithmetic.
  const unsigned in_first_row = smaller<int64_t>(scan.cols - first_col, kTile),
                 period = smaller<int64_t>(scan.cols, kTile);
  transfer(team, count, read, [&](int i, Nonzero<T> entry) {
    if (result.values != nullptr) store_streaming(result.values + start + i, entry.value);
    store_streaming(
        result.col + start + i,
        static_cast<Index>(entry.position < in_first_row ? first_col + entry.position
                                                         : (entry.position - in_first_row) % period));
  });
}

// Each team of threads copies a tile from the stash. Then the whole block reads those of its tiles again that
// did not fit. A block's tiles lie far apart, which spreads a dense stretch over many blocks.
template <typename T, typename Index>
__global__ void __launch_bounds__(kThreads, resident_blocks(4))
    fetch_kernel(const DenseScan scan, const Stash stash, uint64_t significant, int team_size,
                 const Result<T, Index> result) {
  __shared__ RankScan::TempStorage storage;
  __shared__ uint32_t words[kThreads];
  __shared__ uint16_t positions[kTile];
  const Team team{static_cast<int>(threadIdx.x) & (team_size - 1), team_size};
  const int64_t block = gridDim.x - 1 - blockIdx.x;  // The last tiles may still be in L2.
  bool overflows = false;
  if (const int64_t index = block + int64_t{threadIdx.x / team_size} * gridDim.x; index < stash.tiles) {
    const int64_t start = stash.starts[index], slot = index * stash.capacity;
    const int count = stash.counts[index];
    const ScanTile<T> tile(scan, stash, index);
    const Span rows = tile.rows(scan.cols);
    const uint16_t* ranks = stash.row_ranks + tile.matrix * scan.rows + rows.begin;
    Index* crow = result.crow + tile.matrix * (scan.rows + 1) + rows.begin;
    transfer(
        team, rows.size(), [&](int i) { return load_streaming(ranks + i); },
        [&](int i, uint16_t rank) {
          store_streaming(crow + i, static_cast<Index>(start - tile.matrix * result.nnz + rank));
        });
    if (tile.first <= 0 && team.member == 0) crow[scan.rows] = result.nnz;
    overflows = count > stash.capacity;
    write_entries(scan, tile, result, start, overflows ? 0 : count, team, [&](int i) {
      return Nonzero<T>{load_streaming(static_cast<const T*>(stash.values) + slot + i),
                        load_streaming(stash.positions + slot + i)};
    });
  }
  if (!__syncthreads_or(overflows)) return;
#pragma unroll 1
  for (int64_t index = block; index < stash.tiles; index += gridDim.x) {
    if (stash.counts[index] <= stash.capacity) continue;
    const ScanTile<T> tile(scan, stash, index);
    const uint32_t word = find_nonzeros(tile, significant, words);
    int rank, count;
    RankScan(storage).ExclusiveSum(__popc(word), rank, count);
    list_positions(word, rank, positions);
    __syncthreads();
    write_entries(scan, tile, result, stash.starts[index], count, {static_cast<int>(threadIdx.x), kThreads},
                  [&](int i) { return Nonzero<T>{__ldg(tile.x + positions[i]), positions[i]}; });
    __syncthreads();
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    mark_kernel(const T* x, int64_t size, int64_t inner, uint64_t significant, uint8_t* marks) {
  for (int64_t i = grid_thread(); i < size; i += grid_threads()) {
    if (is_nonzero(x[i], significant)) marks[i / inner] = 1;
  }
}

}  // namespace

size_t scan_workspace_bytes(const DenseScan& scan) {
  return Stash(scan, nullptr).bytes;
}

void count_nonzeros(const DenseScan& scan, void* workspace, int64_t* totals, const Queue& queue) {
  const Stash stash(scan, workspace);
  dispatch_bits(element_bytes(scan.dtype), [&](auto bits) {
    launch_dependent<count_kernel<decltype(bits)>>(stash.tiles, 0, queue, scan, stash,
                                                   significant_bits(scan.dtype));
  });
  const int64_t run = round_up(ceil_div(stash.tiles, queue.multiprocessors), kCountsPerStep);
  launch_dependent<running_sum_kernel>(ceil_div(stash.tiles, run), 0, queue, stash, run, totals);
}

void fetch_nonzeros(const DenseScan& scan, void* workspace, int64_t nnz, IndexArray crow, IndexArray col,
                    void* values, const Queue& queue) {
  const Stash stash(scan, workspace);
  // Tiles with little to write share a block, as long as there are enough blocks to fill the device.
  const int64_t for_work = (nnz + scan.rows) / stash.tiles_per_matrix / (2 * kUnroll);
  const int64_t for_device = int64_t{queue.multiprocessors} * 2 * kThreads / stash.tiles;
  const int team = 1 << ceil_log2(std::clamp<int64_t>(std::max(for_work, for_device), kWarp, kThreads));
  dispatch_bits(element_bytes(scan.dtype), [&](auto bits) {
    const auto launch = [&](auto index) {
      using T = decltype(bits);
      using Index = decltype(index);
      const Result<T, Index> result{nnz, static_cast<Index*>(crow.data), static_cast<Index*>(col.data),
                                    static_cast<T*>(values)};
      fetch_kernel<<<grid_size(ceil_div(stash.tiles, kThreads / team)), kThreads, 0, queue.stream>>>(
          scan, stash, significant_bits(scan.dtype), team, result);
    };
    col.is_64_bit ? launch(int64_t{}) : launch(int32_t{});
  });
}

void mark_nonzero_runs(Dtype dtype, const void* x, int64_t runs, int64_t inner, uint8_t* marks,
                       const Queue& queue) {
  cudaMemsetAsync(marks, 0, runs, queue.stream);
  dispatch_bits(element_bytes(dtype), [&](auto bits) {
    mark_kernel<<<striding_grid(runs * inner, queue), kThreads, 0, queue.stream>>>(
        static_cast<const decltype(bits)*>(x), runs * inner, inner, significant_bits(dtype), marks);
  });
}

}  // namespace aten_csr::kernels
