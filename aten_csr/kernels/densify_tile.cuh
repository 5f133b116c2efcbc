// Tiles of the dense output, and the slow path that computes one from unsorted or repeated columns.
#pragma once

#include "aten_csr/kernels/densify.h"
#include "aten_csr/kernels/device.cuh"
#include "aten_csr/kernels/numeric.cuh"

namespace aten_csr::kernels {

template <typename T, bool kAdds_>
struct TypedDensify : Densify {
  using Element = T;
  static constexpr bool kAdds = kAdds_;

  Tiling tiling;
  Acc<T> factor;
  bool is_scaled;

  TypedDensify(const Densify& job, const Tiling& tiling)
      : Densify(job), tiling(tiling), factor(number_as<Acc<T>>(job.scale)), is_scaled(!job.scale.is_one()) {}

  __device__ __forceinline__ T combine(T dense, Acc<T> sparse) const {
    // Multiplying by a complex 1 would turn an infinity into NaN.
    if (kIsComplex<T> && !is_scaled) return narrow<T>(widen(dense) + sparse);
    return narrow<T>(scales_x ? multiply_add(factor, widen(dense), sparse)
                              : multiply_add(factor, sparse, widen(dense)));
  }
};

struct Tile {
  int64_t first_row, first_col;
  int rows, width;
};

template <typename Index>
__device__ __forceinline__ Tile tile_at(const Tiling& tiling, Index index) {
  const int64_t band = index / static_cast<Index>(tiling.pieces);
  const int64_t row = band * tiling.tile_rows, col = (index - band * tiling.pieces) * tiling.tile_width;
  return {row, col, static_cast<int>(smaller<int64_t>(tiling.tile_rows, tiling.rows - row)),
          static_cast<int>(smaller<int64_t>(tiling.tile_width, tiling.width - col))};
}

struct OutputRow {
  int64_t matrix, row;
};

__device__ __forceinline__ OutputRow output_row(const Densify& job, int64_t flat_row) {
  const int64_t matrix = flat_row < job.out_rows ? 0 : flat_row / job.out_rows;
  return {matrix, flat_row - matrix * job.out_rows};
}

__device__ __forceinline__ Span source_entries(const Densify& job, OutputRow at, bool& valid) {
  int64_t row = at.row;
  if (job.rows.data != nullptr) {
    row = job.rows[row];
    if (row < 0) row += job.a.rows;
    if (!in_range(row, job.a.rows)) {
      valid = false;
      return {0, 0};
    }
  }
  return row_span(job.a, at.matrix, row, valid);
}

// Unlike those on global memory, atomics on shared memory keep subnormals.
template <typename A>
__device__ __forceinline__ void add_to_shared(A* sum, A value) {
  if constexpr (kIsComplex<A>) {
    atomicAdd(&sum->re, value.re);
    atomicAdd(&sum->im, value.im);
  } else {
    atomicAdd(sum, value);
  }
}

// One output element: the sum and count of its entries. A single entry is copied from `first`, bit for bit.
template <typename T>
struct Cell {
  Acc<T> sum;
  T first;
  unsigned count;
};

template <typename Job, typename T = typename Job::Element>
__device__ __forceinline__ void collect_window(const Job& job, const Tile& window, Cell<T>* cells) {
  const int team = window.rows == 1 ? kThreads : kWarp, member = threadIdx.x % team;
  const int64_t inner = job.a.inner;
  const int lanes = 1 << ceil_log2(smaller<int64_t>(inner, team));
  bool valid = true;
  for (int r = threadIdx.x / team; r < window.rows; r += kThreads / team) {
    const OutputRow at = output_row(job, window.first_row + r);
    const Span span = source_entries(job, at, valid);
    const IndexArray cols = job.a.col_of(at.matrix);
    const T* values = job.a.template values_of<T>(at.matrix);
#pragma unroll 1
    for (int64_t entry = span.begin + member / lanes; entry < span.end; entry += team / lanes) {
      const int64_t col = cols[entry];
      valid &= in_range(col, job.a.cols);
      if (!valid) break;
      const int64_t offset = col * inner - window.first_col, end = smaller(inner, window.width - offset);
#pragma unroll 1
      for (int64_t k = larger<int64_t>(0, -offset) + member % lanes; k < end; k += lanes) {
        Cell<T>& cell = cells[r * window.width + offset + k];
        const T value = values[entry * inner + k];
        if (atomicAdd(&cell.count, 1u) == 0) cell.first = value;
        add_to_shared(&cell.sum, widen(value));
      }
    }
  }
  __syncthreads();
  assert_indices(valid);
}

template <typename Job, typename T = typename Job::Element>
__device__ __forceinline__ void write_window(const Job& job, const Tile& window, const Cell<T>* cells) {
#pragma unroll 1
  for (int i = threadIdx.x; i < window.rows * window.width; i += kThreads) {
    const Cell<T>& cell = cells[i];
    if (job.stored_only && cell.count == 0) continue;
    const OutputRow at = output_row(job, window.first_row + i / window.width);
    const int64_t flat_col = window.first_col + i % window.width;
    const int64_t col = job.a.inner == 1 ? flat_col : flat_col / job.a.inner,
                  k = flat_col - col * job.a.inner;
    T& out = *job.out.template at<T>(at.matrix, at.row, col, k);
    if constexpr (Job::kAdds) {
      out = job.combine(*job.x.template at<T>(at.matrix, at.row, col, k),
                        cell.count > 1 ? cell.sum : widen(cell.first));
    } else {
      out = cell.count > 1 ? narrow<T>(cell.sum) : cell.first;
    }
  }
}

// Takes unsorted and repeated columns, dense dimensions and any strides. It reads a row's entries once for
// each window that fits in `scratch`, the block's scratch_bytes of shared memory. The whole block calls it.
template <typename Job>
__device__ __noinline__ void accumulate_tile(const Job& job, int64_t index, void* scratch) {
  const Tile tile = tile_at(job.tiling, index);
  using T = typename Job::Element;
  auto* cells = static_cast<Cell<T>*>(scratch);
  const int capacity = job.tiling.scratch_bytes / sizeof(Cell<T>);
  const int width = smaller(tile.width, capacity), rows = capacity / width;
  for (int row = 0; row < tile.rows; row += rows) {
    for (int col = 0; col < tile.width; col += width) {
      const Tile window{tile.first_row + row, tile.first_col + col, smaller(rows, tile.rows - row),
                        smaller(width, tile.width - col)};
      __syncthreads();
#pragma unroll 1
      for (int i = threadIdx.x; i < window.rows * window.width; i += kThreads) cells[i] = Cell<T>{};
      __syncthreads();
      collect_window(job, window, cells);
      write_window(job, window, cells);
    }
  }
}

}  // namespace aten_csr::kernels
