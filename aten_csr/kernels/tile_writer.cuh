// The fast path of to_dense and add: a block scatters its tile's entries into shared memory, then writes
// each output byte once. It checks the order of the columns as it reads them.
#pragma once

#include <cub/block/block_scan.cuh>

#include "aten_csr/kernels/balance.cuh"
#include "aten_csr/kernels/densify_tile.cuh"

namespace aten_csr::kernels {

// The tile's entries, numbered from 0 across its rows.
struct TileEntries {
  int count;      // Or kNotCanonical.
  int64_t first;  // If they lie together, the index of the first in the `col` array of the whole batch.
};

// A row has more entries than columns, and so has duplicates.
constexpr int kNotCanonical = -1;

// A tile's rows, in shared memory after its cells. `row_list_bytes` gives the size.
struct RowList {
  uint16_t* starts;  // The number of each row's first entry.
  // Unless the rows are adjacent: each row's first index into `col`, and its matrix within the tile.
  int64_t* first;
  uint8_t* matrix;

  __device__ RowList(const Densify& job, const Tiling& tiling, void* shared) {
    first = reinterpret_cast<int64_t*>(static_cast<char*>(shared) + tiling.cell_bytes);
    starts = reinterpret_cast<uint16_t*>(first + (has_adjacent_rows(job) ? 0 : tiling.tile_rows));
    matrix = reinterpret_cast<uint8_t*>(starts + tiling.tile_rows);
  }
};

template <typename Index>
__device__ __forceinline__ TileEntries list_adjacent_rows(const Csr& a, const Tile& tile, const RowList& list,
                                                          bool& valid) {
  using Unsigned = std::make_unsigned_t<Index>;
  const Index* crow = static_cast<const Index*>(a.crow.data) + tile.first_row;
  const Index first = crow[0], last = crow[tile.rows];
  bool too_long = false;
#pragma unroll 4
  for (int r = threadIdx.x; r < tile.rows; r += kThreads) {
    const Index begin = crow[r], end = crow[r + 1];
    valid &= begin <= end;
    too_long |= static_cast<Unsigned>(end) - static_cast<Unsigned>(begin) > static_cast<Unsigned>(tile.width);
    list.starts[r] = static_cast<Unsigned>(begin) - static_cast<Unsigned>(first);
  }
  valid &= (tile.first_row == 0 ? first == 0 : first >= 0) &&
           (tile.first_row + tile.rows == a.rows ? last == a.nnz : last <= a.nnz);
  return {__syncthreads_or(too_long || !valid) ? kNotCanonical : static_cast<int>(last - first), first};
}

__device__ __forceinline__ TileEntries list_scattered_rows(const Densify& job, const Tile& tile,
                                                           const RowList& list, bool& valid) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  int64_t length = 0;
  if (threadIdx.x < tile.rows) {
    const OutputRow at = output_row(job, tile.first_row + threadIdx.x);
    const Span span = source_entries(job, at, valid);
    list.first[threadIdx.x] = at.matrix * job.a.col_stride + span.begin;
    list.matrix[threadIdx.x] = at.matrix - output_row(job, tile.first_row).matrix;
    length = span.size();
  }
  int start, count;
  Scan(storage).ExclusiveSum(length > tile.width ? 0 : static_cast<int>(length), start, count);
  if (threadIdx.x < tile.rows) list.starts[threadIdx.x] = start;
  return {__syncthreads_or(length > tile.width) ? kNotCanonical : count, 0};
}

// For a tile that is part of one row. Lists a few more entries than fall in it. Neighbouring tiles run the
// same search for their common border, so every adjacent pair of entries is compared by one of them, and an
// unsorted row cannot go unnoticed.
template <typename Index>
__device__ __forceinline__ TileEntries list_piece_of_row(const Densify& job, const Tiling& tiling,
                                                         const Tile& tile, const RowList& list, bool& valid) {
  constexpr int kSlack = 128;
  // A few pieces read all of so short a row sooner than they search it.
  constexpr int kFewPieces = 4, kShortRow = 4 * kThreads;
  __shared__ int64_t borders[2];
  if (warp_id() < 2) {
    const OutputRow at = output_row(job, tile.first_row);
    const Span span = source_entries(job, at, valid);
    const Index* cols = static_cast<const Index*>(job.a.col.data) + at.matrix * job.a.col_stride;
    const int64_t border = tile.first_col + warp_id() * tile.width;
    Span found = span;
    if (border > 0 && border < job.a.cols && !(tiling.pieces <= kFewPieces && span.size() <= kShortRow)) {
      found = warp_search(span, __fdividef(border, job.a.cols), kSlack,
                          [&](int64_t entry) { return cols[entry] >= border; });
    }
    const int64_t entry = warp_id() == 0 ? larger(span.begin, found.begin - 1) : found.end;
    if (lane_id() == 0) borders[warp_id()] = at.matrix * job.a.col_stride + entry;
    if (threadIdx.x == 0) list.starts[0] = 0;
  }
  __syncthreads();
  const int64_t length = larger<int64_t>(borders[1] - borders[0], 0);
  return {length > larger(tile.width + 2 * kSlack + 1, kShortRow) ? kNotCanonical : static_cast<int>(length),
          borders[0]};
}

// Returns false as soon as the columns of a row fail to rise. Columns fit 31 bits, which spares registers.
// kTogether: the entries follow each other in memory, so they can be loaded before their rows are known.
template <bool kTogether, typename Index, typename T>
__device__ __forceinline__ bool scatter_entries(const Densify& job, const Tile& tile, const RowList& list,
                                                TileEntries entries, T* cells, bool& valid) {
  constexpr int kUnroll = kTogether ? 4 : 2;
  const Csr& a = job.a;
  const Index* tile_cols = static_cast<const Index*>(a.col.data) + entries.first;
  const int64_t skew = a.values_stride - a.col_stride;
  const T* tile_values =
      static_cast<const T*>(a.values) + entries.first + output_row(job, tile.first_row).matrix * skew;
#pragma unroll 1
  for (int done = 0; done < entries.count; done += kUnroll * kThreads) {
    const int base = done + threadIdx.x;
    Index cols[kUnroll];
    T values[kUnroll];
    int previous[kUnroll], rows[kUnroll] = {};
    const auto load = [&](int u, int64_t index, int64_t values_index, bool has_previous) {
      cols[u] = load_cached(tile_cols + index);
      previous[u] = has_previous ? load_cached(reinterpret_cast<const int*>(tile_cols + index - 1)) : -1;
      values[u] = load_cached(tile_values + values_index);
    };
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int i = base + u * kThreads;
      if (kTogether && i < entries.count) load(u, i, i, i > 0);
    }
    // The last row that starts at or before each entry. The searches overlap each other's latency.
#pragma unroll 1
    for (int left = base < entries.count ? tile.rows : 0; left > 1; left -= left / 2) {
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (list.starts[rows[u] + left / 2] <= base + u * kThreads) rows[u] += left / 2;
      }
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int i = base + u * kThreads;
      if (kTogether || i >= entries.count) continue;
      const int64_t index = list.first[rows[u]] + (i - list.starts[rows[u]]);
      load(u, index, index + list.matrix[rows[u]] * skew, i > list.starts[rows[u]]);
    }
    bool rises = true;
    int places[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int i = base + u * kThreads;
      places[u] = -1;
      if (i >= entries.count) continue;
      const unsigned offset = static_cast<unsigned>(cols[u]) - static_cast<unsigned>(tile.first_col);
      valid &= in_range(cols[u], a.cols);
      rises &= (i == list.starts[rows[u]]) | (previous[u] < static_cast<int>(cols[u]));
      if (offset < static_cast<unsigned>(tile.width)) places[u] = rows[u] * tile.width + offset;
    }
    if (!__syncthreads_and(rises)) return false;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (places[u] >= 0) cells[places[u]] = values[u];
    }
  }
  return true;
}

// Scatters the tile's entries into `cells`, and returns whether they were canonical.
template <typename Index, typename Job, typename T = typename Job::Element>
__device__ __forceinline__ bool fill_cells(const Job& job, const Tile& tile, void* shared, T* cells) {
  const RowList list(job, job.tiling, shared);
  const bool is_piece = job.tiling.pieces > 1, adjacent = has_adjacent_rows(job);
  bool valid = true;
  const TileEntries entries = is_piece   ? list_piece_of_row<Index>(job, job.tiling, tile, list, valid)
                              : adjacent ? list_adjacent_rows<Index>(job.a, tile, list, valid)
                                         : list_scattered_rows(job, tile, list, valid);
  const bool canonical =
      entries.count != kNotCanonical &&
      (is_piece || adjacent ? scatter_entries<true, Index>(job, tile, list, entries, cells, valid)
                            : scatter_entries<false, Index>(job, tile, list, entries, cells, valid));
  assert_indices(valid);
  return canonical;
}

// How `x` can be read beside 16-byte stores to the output.
enum class Addend { Flat, PackedRows, Scattered };

template <typename T>
__device__ __forceinline__ const T* addend_at(const Densify& job, const Tile& tile, int i) {
  const int r = static_cast<unsigned>(i) / tile.width;
  const OutputRow at = output_row(job, tile.first_row + r);
  return job.x.at<T>(at.matrix, at.row, tile.first_col + (i - r * tile.width));
}

template <typename Job, typename T = typename Job::Element>
__device__ __forceinline__ void store_singly(const Job& job, const Tile& tile, const T* cells, T* out,
                                             int begin, int end) {
#pragma unroll 1
  for (int i = begin + threadIdx.x; i < end; i += kThreads) {
    if constexpr (Job::kAdds) {
      out[i] = job.combine(load_cached(addend_at<T>(job, tile, i)), widen(cells[i]));
    } else {
      out[i] = cells[i];
    }
  }
}

// Stores the packs in [begin, end), the lanes of a warp covering whole cache lines.
template <int kUnroll, typename Job, typename AddendAt, typename T = typename Job::Element>
__device__ __forceinline__ void store_packs(const Job& job, const T* cells, T* out, int shift, int begin,
                                            int end, AddendAt addend_at) {
  constexpr int kSize = Pack<T>::kSize, kStep = kThreads * kSize;
  int base = threadIdx.x * kSize - shift;
  if (base < begin) base += kStep;
#pragma unroll 1
  for (; base < end; base += kUnroll * kStep) {
    uint4 dense[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int i = base + u * kStep;
      if (Job::kAdds && i < end) dense[u] = __ldg(reinterpret_cast<const uint4*>(addend_at(i)));
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int i = base + u * kStep;
      if (i >= end) break;
      // Without the copy, the compiler reads the elements one by one.
      const uint4 bits = *reinterpret_cast<const uint4*>(cells + i);
      auto pack = bit_cast<Pack<T>>(bits);
      if constexpr (Job::kAdds) {
        const auto addends = bit_cast<Pack<T>>(dense[u]);
#pragma unroll
        for (int k = 0; k < kSize; ++k) pack.items[k] = job.combine(addends.items[k], widen(pack.items[k]));
      }
      __stcs(reinterpret_cast<uint4*>(out + i), bit_cast<uint4>(pack));
    }
  }
}

#if __CUDA_ARCH__ >= 900
constexpr bool kHasBulkCopy = true;
#else
constexpr bool kHasBulkCopy = false;
#endif

// Waits for the block's writes to shared memory, and has the copy engine (sm_90) stream them to `out`.
__device__ __forceinline__ void store_in_bulk(void* out, const void* cells, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  if (threadIdx.x != kThreads - 1 || bytes == 0) return;
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;"
      "cp.async.bulk.commit_group;"
      "cp.async.bulk.wait_group.read 0;" ::"l"(out),
      "r"(static_cast<unsigned>(__cvta_generic_to_shared(cells))), "r"(bytes), "l"(policy)
      : "memory");
#endif
}

// `cells` and `out` both start `shift` elements into a cache line. The whole block calls it.
template <typename Job, typename T = typename Job::Element>
__device__ __forceinline__ void store_tile(const Job& job, Addend addend, const Tile& tile, const T* cells,
                                           T* out, int shift) {
  constexpr int kSize = Pack<T>::kSize;
  const int count = tile.rows * tile.width;
  const int begin = Job::kAdds && addend == Addend::Scattered ? count : smaller(-shift & (kSize - 1), count);
  const int end = begin + (count - begin) / kSize * kSize;
  if constexpr (kHasBulkCopy && !Job::kAdds) {
    store_in_bulk(out + begin, cells + begin, (end - begin) * sizeof(T));
  } else {
    __syncthreads();
    if (!Job::kAdds || addend == Addend::Flat) {
      const T* x = static_cast<const T*>(job.x.data) + (out - static_cast<T*>(job.out.data));
      store_packs<4>(job, cells, out, shift, begin, end, [&](int i) { return x + i; });
    } else if (addend == Addend::PackedRows) {
      store_packs<1>(job, cells, out, shift, begin, end, [&](int i) { return addend_at<T>(job, tile, i); });
    }
  }
  store_singly(job, tile, cells, out, 0, begin);
  store_singly(job, tile, cells, out, end, count);
}

// Blocks per multiprocessor. More would spill registers, which costs more than the occupancy gains.
template <typename Job>
constexpr int kResidentTiles = Job::kAdds || sizeof(typename Job::Element) > 4 ? 4 : kMaxResidentTiles;

// If its columns are unsorted, a tile of whole rows takes the slow path at once. A tile that is part of a row
// sets `needs_repair`, and a second kernel redoes the row.
template <typename Job>
__global__ void __launch_bounds__(kThreads, resident_blocks(kResidentTiles<Job>))
    write_tiles(const __grid_constant__ Job job, Addend addend, uint8_t* needs_repair) {
  using T = typename Job::Element;
  extern __shared__ uint4 shared[];
  const Tile tile = tile_at(job.tiling, blockIdx.x);
  const auto tile_out = [&] {
    return static_cast<T*>(job.out.data) + tile.first_row * job.a.cols + tile.first_col;
  };
  const int shift = reinterpret_cast<uintptr_t>(tile_out()) % kLineBytes / sizeof(T);
  T* cells = reinterpret_cast<T*>(shared) + shift;
  const int packs = (shift + tile.rows * tile.width + Pack<T>::kSize - 1) / Pack<T>::kSize;
#pragma unroll 4
  for (int i = threadIdx.x; i < packs; i += kThreads) shared[i] = uint4{};
  wait_for_primary();
  trigger_dependent_launch();

  const bool is_piece = job.tiling.pieces > 1;
  const bool canonical = job.a.col.is_64_bit ? fill_cells<int64_t>(job, tile, shared, cells)
                                             : fill_cells<int32_t>(job, tile, shared, cells);
  if (is_piece && threadIdx.x == 0) needs_repair[blockIdx.x] = !canonical;
  if (canonical) {
    store_tile(job, addend, tile, cells, tile_out(), shift);
  } else if (!is_piece) {
    accumulate_tile(job, blockIdx.x, shared);
  }
}

}  // namespace aten_csr::kernels
