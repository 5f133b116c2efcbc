#include <cub/block/block_scan.cuh>

#include "aten_csr/kernels/device.cuh"
#include "aten_csr/kernels/from_dense.h"

namespace aten_csr::kernels {
namespace {

constexpr int kTile = DenseScan::kTileElements;
constexpr int kScanThreads = 1024;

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

struct ScanTile {
  int64_t matrix, first, word;  // `word` is this thread's, within the matrix.
  int size;
};

__device__ __forceinline__ ScanTile this_tile(const DenseScan& scan) {
  const unsigned tiles = scan.tiles();
  const int64_t first = int64_t{blockIdx.x % tiles} * kTile;
  return {blockIdx.x / tiles, first, first / kWarp + threadIdx.x,
          static_cast<int>(smaller<int64_t>(kTile, scan.rows * scan.cols - first))};
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    mask_kernel(const DenseScan scan, uint64_t significant, uint32_t* mask, int64_t* counts) {
  constexpr int kUnroll = sizeof(T) > 8 ? 8 : 16;
  __shared__ int warp_counts[kThreads / kWarp];
  const ScanTile tile = this_tile(scan);
  const int start = warp_id() * kWarp * kWarp + lane_id();
  const T* x = static_cast<const T*>(scan.x) + tile.matrix * scan.rows * scan.cols + tile.first + start;
  uint32_t word = 0;
  int count = 0;
#pragma unroll
  for (int base = 0; base < kWarp; base += kUnroll) {
    T loaded[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      loaded[u] = (base + u) * kWarp < tile.size - start ? __ldg(x + (base + u) * kWarp) : T{};
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const uint32_t bits = __ballot_sync(kAllLanes, is_nonzero(loaded[u], significant));
      if (lane_id() == base + u) word = bits;
      count += __popc(bits);
    }
  }
  if (tile.word < scan.words()) mask[tile.matrix * scan.words() + tile.word] = word;
  if (lane_id() == 0) warp_counts[warp_id()] = count;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int w = 1; w < kThreads / kWarp; ++w) count += warp_counts[w];
  counts[blockIdx.x] = count;
}

// One block is enough for one number per tile, and needs a single launch and no workspace.
__global__ void __launch_bounds__(kScanThreads) running_sum_kernel(int64_t* counts, int64_t size) {
  constexpr int kItems = 4;
  using Scan = cub::BlockScan<int, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  int64_t before = 0;
  for (int64_t base = 0; base < size; base += kItems * kScanThreads) {
    const int64_t first = base + threadIdx.x * kItems;
    int items[kItems], total;
#pragma unroll
    for (int u = 0; u < kItems; ++u) items[u] = first + u < size ? counts[first + u] : 0;
    Scan(storage).InclusiveSum(items, items, total);
#pragma unroll
    for (int u = 0; u < kItems; ++u) {
      if (first + u < size) counts[first + u] = before + items[u];
    }
    before += total;
    __syncthreads();
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    fetch_kernel(const DenseScan scan, const uint32_t* mask, const int64_t* ends, int64_t nnz,
                 IndexArray crow, IndexArray col, T* values) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  __shared__ uint16_t positions[kTile];
  __shared__ uint32_t words[kThreads];
  __shared__ int ranks[kThreads];
  const ScanTile tile = this_tile(scan);
  const int64_t first_entry = blockIdx.x == 0 ? 0 : ends[blockIdx.x - 1];
  uint32_t word = tile.word < scan.words() ? mask[tile.matrix * scan.words() + tile.word] : 0;
  int rank, count;
  Scan(storage).ExclusiveSum(__popc(word), rank, count);
  words[threadIdx.x] = word;
  ranks[threadIdx.x] = rank;
  for (; word != 0; word &= word - 1) positions[rank++] = threadIdx.x * kWarp + __ffs(word) - 1;
  __syncthreads();

  const int64_t first_row = tile.first / scan.cols, first_col = tile.first - first_row * scan.cols;
  const T* x = static_cast<const T*>(scan.x) + tile.matrix * scan.rows * scan.cols + tile.first;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kThreads) {
    const int position = positions[i];
    if (values != nullptr) values[first_entry + i] = __ldg(x + position);
    int64_t column = first_col + position;
    if (column >= scan.cols) {
      column = scan.cols >= kTile ? column - scan.cols
                                  : static_cast<unsigned>(column) % static_cast<unsigned>(scan.cols);
    }
    col.set(first_entry + i, column);
  }

  const IndexArray starts = crow + tile.matrix * (scan.rows + 1);
  for (int64_t row = first_row + (first_col > 0) + threadIdx.x; row * scan.cols < tile.first + tile.size;
       row += kThreads) {
    const int position = row * scan.cols - tile.first, w = position / kWarp;
    const int before = ranks[w] + __popc(words[w] & ((1u << position % kWarp) - 1));
    starts.set(row, first_entry - tile.matrix * nnz + before);
  }
  if (tile.first == 0 && threadIdx.x == 0) starts.set(scan.rows, nnz);
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    mark_kernel(const T* x, int64_t size, int64_t inner, uint64_t significant, uint8_t* marks) {
  for (int64_t i = grid_thread(); i < size; i += grid_threads()) {
    if (is_nonzero(x[i], significant)) marks[i / inner] = 1;
  }
}

}  // namespace

void count_nonzeros(const DenseScan& scan, uint32_t* mask, int64_t* ends, const Queue& queue) {
  const unsigned tiles = grid_size(scan.batch * scan.tiles());
  dispatch_bits(element_bytes(scan.dtype), [&](auto bits) {
    mask_kernel<decltype(bits)>
        <<<tiles, kThreads, 0, queue.stream>>>(scan, significant_bits(scan.dtype), mask, ends);
  });
  running_sum_kernel<<<1, kScanThreads, 0, queue.stream>>>(ends, tiles);
}

void fetch_nonzeros(const DenseScan& scan, const uint32_t* mask, const int64_t* ends, int64_t nnz,
                    IndexArray crow, IndexArray col, void* values, const Queue& queue) {
  dispatch_bits(element_bytes(scan.dtype), [&](auto bits) {
    fetch_kernel<<<grid_size(scan.batch * scan.tiles()), kThreads, 0, queue.stream>>>(
        scan, mask, ends, nnz, crow, col, static_cast<decltype(bits)*>(values));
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
