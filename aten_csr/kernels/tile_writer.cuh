// The fast path of to_dense and add: a block scatters its tile's entries into shared memory, then writes
// each output byte once. It checks the order of the columns as it reads them.
#pragma once

#include <cub/block/block_scan.cuh>

#include "aten_csr/kernels/balance.cuh"
#include "aten_csr/kernels/densify_tile.cuh"

namespace aten_csr::kernels {

// The tile's entries, numbered from 0 across its rows.
struct TileEntries {
  int starts[kThreads + 1];
  int64_t first_entry[kThreads];  // In the row's own matrix.
  uint8_t matrix[kThreads];       // Counted from the tile's first.
};

// Returns whether a row is too long to be free of duplicates.
__device__ __forceinline__ bool list_whole_rows(const Densify& job, const Tile& tile, TileEntries& list,
                                                bool& valid) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  int64_t length = 0;
  if (threadIdx.x < tile.rows) {
    const OutputRow at = output_row(job, tile.first_row + threadIdx.x);
    const Span span = source_entries(job, at, valid);
    list.first_entry[threadIdx.x] = span.begin;
    list.matrix[threadIdx.x] = at.matrix - output_row(job, tile.first_row).matrix;
    length = span.size();
  }
  int end = length > tile.width ? 0 : length;
  if (tile.rows > 1) Scan(storage).InclusiveSum(end, end);
  if (threadIdx.x == 0) list.starts[0] = 0;
  list.starts[threadIdx.x + 1] = end;
  return __syncthreads_or(length > tile.width);
}

// Lists a few entries more than fall in the piece. Neighbouring pieces run the same search for their common
// border, so between them they see every adjacent pair of the row, sorted or not.
__device__ __forceinline__ bool list_piece_of_row(const Densify& job, const Tile& tile, TileEntries& list,
                                                  bool& valid) {
  constexpr int kSlack = 128;
  __shared__ int64_t borders[2];
  if (warp_id() < 2) {
    const OutputRow at = output_row(job, tile.first_row);
    const Span span = source_entries(job, at, valid);
    const IndexArray cols = job.a.col_of(at.matrix);
    const int64_t border = tile.first_col + warp_id() * tile.width;
    Span found = span;
    if (border > 0 && border < job.a.cols) {
      found = warp_search(span, __fdividef(border, job.a.cols), kSlack,
                          [&](int64_t entry) { return cols[entry] >= border; });
    }
    if (lane_id() == 0) borders[warp_id()] = warp_id() == 0 ? larger(span.begin, found.begin - 1) : found.end;
  }
  __syncthreads();
  const int64_t length = larger<int64_t>(borders[1] - borders[0], 0);
  if (threadIdx.x == 0) {
    list.starts[0] = 0;
    list.starts[1] = length;
    list.first_entry[0] = borders[0];
    list.matrix[0] = 0;
  }
  __syncthreads();
  return length > tile.width + 2 * kSlack + 1;
}

// Returns false as soon as the columns of a row fail to rise.
template <typename T, typename Index>
__device__ __forceinline__ bool scatter_entries(const Densify& job, const Tile& tile, const TileEntries& list,
                                                const Index* all_cols, T* cells, bool& valid) {
  constexpr int kUnroll = 4;
  const int64_t first_matrix = output_row(job, tile.first_row).matrix;
  const int count = list.starts[tile.rows];
  for (int base = 0; base < count; base += kUnroll * kThreads) {
    Index cols[kUnroll], previous[kUnroll];
    T values[kUnroll];
    int places[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int i = base + u * kThreads + threadIdx.x;
      places[u] = -1;
      if (i >= count) continue;
      const int r = first_past(0, tile.rows - 1, [&](int row) { return list.starts[row + 1] > i; });
      const int within_row = i - list.starts[r];
      const int64_t matrix = first_matrix + list.matrix[r], entry = list.first_entry[r] + within_row;
      const Index* col = all_cols + matrix * job.a.col_stride + entry;
      cols[u] = load_cached(col);
      previous[u] = within_row > 0 ? load_cached(col - 1) : -1;
      values[u] = load_cached(job.a.values_of<T>(matrix) + entry);
      places[u] = r * tile.width;
    }
    bool rises = true;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (places[u] < 0) continue;
      valid &= in_range(cols[u], job.a.cols);
      rises &= previous[u] < cols[u];
      const uint64_t offset = static_cast<uint64_t>(cols[u]) - tile.first_col;
      places[u] = offset < static_cast<uint64_t>(tile.width) ? places[u] + static_cast<int>(offset) : -1;
    }
    if (!__syncthreads_and(rises)) return false;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (places[u] >= 0) cells[places[u]] = values[u];
    }
  }
  __syncthreads();
  return true;
}

// How `x` can be read beside 16-byte stores to the output.
enum class Addend { Flat, PackedRows, Scattered };

template <typename Job, typename T = typename Job::Element>
__device__ __forceinline__ const T* addend_at(const Job& job, Addend addend, const Tile& tile, int i) {
  if (addend == Addend::Flat) {
    return static_cast<const T*>(job.x.data) + tile.first_row * job.a.cols + tile.first_col + i;
  }
  const int r = static_cast<unsigned>(i) / tile.width;
  const OutputRow at = output_row(job, tile.first_row + r);
  return job.x.template at<T>(at.matrix, at.row, tile.first_col + (i - r * tile.width));
}

template <typename Job, typename T = typename Job::Element>
__device__ __forceinline__ void store_singly(const Job& job, Addend addend, const Tile& tile, const T* cells,
                                             T* out, int begin, int end) {
#pragma unroll 1
  for (int i = begin + threadIdx.x; i < end; i += kThreads) {
    if constexpr (Job::kAdds) {
      out[i] = job.combine(load_cached(addend_at(job, addend, tile, i)), widen(cells[i]));
    } else {
      out[i] = cells[i];
    }
  }
}

// `cells` and `out` both start `shift` elements into a cache line.
template <typename Job, typename T = typename Job::Element>
__device__ __forceinline__ void store_tile(const Job& job, Addend addend, const Tile& tile, const T* cells,
                                           T* out, int shift) {
  constexpr int kSize = Pack<T>::kSize, kUnroll = 4, kStep = kThreads * kSize;
  const int count = tile.rows * tile.width;
  if (Job::kAdds && addend == Addend::Scattered) return store_singly(job, addend, tile, cells, out, 0, count);
  const int begin = smaller(-shift & (kSize - 1), count), end = begin + (count - begin) / kSize * kSize;
  for (int base = threadIdx.x * kSize - shift; base < end; base += kUnroll * kStep) {
    Pack<T> dense[kUnroll];
    if constexpr (Job::kAdds) {
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const int i = base + u * kStep;
        if (i < begin || i >= end) continue;
        dense[u] = load_cached(reinterpret_cast<const Pack<T>*>(addend_at(job, addend, tile, i)));
      }
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int i = base + u * kStep;
      if (i < begin || i >= end) continue;
      auto pack = bit_cast<Pack<T>>(*reinterpret_cast<const uint4*>(cells + i));
      if constexpr (Job::kAdds) {
#pragma unroll
        for (int k = 0; k < kSize; ++k) pack.items[k] = job.combine(dense[u].items[k], widen(pack.items[k]));
      }
      *reinterpret_cast<uint4*>(out + i) = bit_cast<uint4>(pack);
    }
  }
  store_singly(job, addend, tile, cells, out, 0, begin);
  store_singly(job, addend, tile, cells, out, end, count);
}

#ifndef TILE_BLOCKS
#define TILE_BLOCKS 6
#endif

// A tile of whole rows mends disorder itself. A piece of a row reports it in `needs_repair`.
template <typename Job>
__global__ void __launch_bounds__(kThreads, resident_blocks(TILE_BLOCKS))
    write_tiles(const __grid_constant__ Job job, Addend addend, uint8_t* needs_repair) {
  using T = typename Job::Element;
  extern __shared__ uint4 shared[];
  __shared__ TileEntries list;
  release_follower();
  const Tile tile = tile_at(job.tiling, blockIdx.x);
  T* out = static_cast<T*>(job.out.data) + tile.first_row * job.a.cols + tile.first_col;
  const int shift = reinterpret_cast<uintptr_t>(out) % kLineBytes / sizeof(T);
  T* cells = reinterpret_cast<T*>(shared) + shift;
  const int packs = (shift + tile.rows * tile.width + Pack<T>::kSize - 1) / Pack<T>::kSize;
#ifdef TILE_PREFETCH
  if (Job::kAdds && addend == Addend::Flat) {
    for (int i = threadIdx.x * (TILE_PREFETCH / sizeof(T)); i < tile.rows * tile.width;
         i += kThreads * (TILE_PREFETCH / sizeof(T)))
      asm volatile("prefetch.global.L2 [%0];" ::"l"(addend_at(job, addend, tile, i)));
  }
#endif
  for (int i = threadIdx.x; i < packs; i += kThreads) shared[i] = uint4{};

  bool valid = true;
  const bool is_piece = job.tiling.pieces > 1;
  bool tidy =
      !(is_piece ? list_piece_of_row(job, tile, list, valid) : list_whole_rows(job, tile, list, valid));
  if (tidy) job.a.col.visit([&](auto* cols) { tidy = scatter_entries(job, tile, list, cols, cells, valid); });
  if (is_piece && threadIdx.x == 0) needs_repair[blockIdx.x] = !tidy;
  if (tidy) {
    store_tile(job, addend, tile, cells, out, shift);
  } else if (!is_piece) {
    accumulate_tile(job, tile, shared);
  }
  assert_indices(valid);
}

}  // namespace aten_csr::kernels
