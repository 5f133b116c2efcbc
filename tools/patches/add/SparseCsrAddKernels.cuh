#pragma once

#include <ATen/ceil_div.h>
#include <ATen/core/Tensor.h>
#include <ATen/cuda/CUDAContext.h>
#include <ATen/native/cuda/KernelUtils.cuh>
#include <c10/cuda/CUDAException.h>
#include <c10/macros/Macros.h>
#include <c10/util/TypeCast.h>

#include <algorithm>
#include <numeric>

// Kernels for dense + alpha * sparse, into a contiguous result. No thread walks
// a row, so the lengths of the rows do not matter, and neighboring threads read
// neighboring entries. Entries are added atomically, because nothing checks by
// default that the columns of a row are sorted and distinct.

namespace at::native::csr_add {

constexpr int kThreads = 256;
constexpr int kEntriesPerBlock = 1024;
constexpr int kTileBytes = 32 * 1024;
constexpr int kVectorBytes = 16;
constexpr int kTilesPerRepairBlock = 16;

// A batch of CSR matrices. CSC is the CSR of the transpose, with the strides of
// the result swapped.
template <typename scalar_t, typename index_t>
struct Addend {
  const index_t* crow;
  const index_t* col;
  const scalar_t* values;
  scalar_t alpha;
  int64_t batches, rows, cols, nnz;
  int64_t row_stride, col_stride;

  C10_HOST_DEVICE int64_t numel() const {
    return rows * cols;
  }

  __device__ void select(int64_t batch) {
    crow += batch * (rows + 1);
    col += batch * nnz;
    values += batch * nnz;
  }

  // The row of an entry, which is known to be in [first, last].
  __device__ int64_t row_of(int64_t entry, int64_t first, int64_t last) const {
    while (first < last) {
      const int64_t middle = (first + last) >> 1;
      if (crow[middle + 1] <= entry) {
        first = middle + 1;
      } else {
        last = middle;
      }
    }
    return first;
  }
};

// A search for the first i in [begin, end) with data[i] >= key, or end.
struct Search {
  int64_t begin, end, key;

  __device__ int64_t step() const {
    return ceil_div<int64_t>(end - begin, kThreads);
  }

  template <typename index_t>
  __device__ bool is_below(const index_t* data) const {
    const int64_t i = begin + (threadIdx.x + 1) * step() - 1;
    return begin < end && i < end && data[i] < key;
  }

  __device__ void narrow(int probes_below) {
    const int64_t width = step();
    begin += width * probes_below;
    end = std::min(end, begin + std::max<int64_t>(width - 1, 0));
  }
};

// Leaves each result in `begin`. The whole block calls it, and probes kThreads
// places at a time; the two searches overlap their loads. A larger key never
// gives a smaller result, even if data is not sorted.
template <typename index_t>
__device__ __forceinline__ void block_lower_bounds(
    const index_t* data,
    Search& low,
    Search& high) {
  while (low.begin < low.end || high.begin < high.end) {
    const bool below_low = low.is_below(data);
    const bool below_high = high.is_below(data);
    low.narrow(__syncthreads_count(below_low));
    high.narrow(__syncthreads_count(below_high));
  }
}

template <typename scalar_t>
__device__ __forceinline__ void atomic_add(
    scalar_t* out,
    int64_t offset,
    int64_t numel,
    scalar_t value) {
  fastAtomicAdd(out, offset, numel, value, /*fast_atomics=*/true);
}

// On global memory, atomicAdd flushes float subnormals. That cannot change the
// sum unless the value is tiny.
__device__ __forceinline__ void atomic_add(
    float* out,
    int64_t offset,
    int64_t /*numel*/,
    float value) {
  if (fabsf(value) > 0x1p-100f) {
    gpuAtomicAddNoReturn(out + offset, value);
    return;
  }
  int* bits = reinterpret_cast<int*>(out + offset);
  int old = *bits;
  int assumed;
  do {
    assumed = old;
    old = atomicCAS(bits, old, __float_as_int(__int_as_float(old) + value));
  } while (old != assumed);
}

__device__ __forceinline__ void atomic_add(
    c10::complex<float>* out,
    int64_t offset,
    int64_t numel,
    c10::complex<float> value) {
  float* parts = reinterpret_cast<float*>(out);
  atomic_add(parts, 2 * offset, 2 * numel, value.real());
  atomic_add(parts, 2 * offset + 1, 2 * numel, value.imag());
}

// Calls f(offset in the result, alpha * value) for the entries [begin, end),
// whose rows are in [first_row, last_row].
template <typename scalar_t, typename index_t, typename F>
__device__ __forceinline__ void for_each_entry(
    const Addend<scalar_t, index_t>& a,
    int64_t begin,
    int64_t end,
    int64_t first_row,
    int64_t last_row,
    F f) {
  constexpr int kUnroll = 2;
  for (int64_t base = begin + threadIdx.x; base < end; base += kUnroll * kThreads) {
    // Several loads are under way before the first atomic.
    index_t cols[kUnroll];
    scalar_t values[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (base + u * kThreads < end) {
        cols[u] = a.col[base + u * kThreads];
        values[u] = a.values[base + u * kThreads];
      }
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (base + u * kThreads < end) {
        CUDA_KERNEL_ASSERT(cols[u] >= 0 && cols[u] < a.cols);
        const int64_t row = a.row_of(base + u * kThreads, first_row, last_row);
        // A complex 1 would turn an infinity into NaN.
        f(row * a.row_stride + cols[u] * a.col_stride,
          a.alpha == scalar_t(1) ? values[u] : scalar_t(a.alpha * values[u]));
      }
    }
  }
}

// out += a. A block takes kEntriesPerBlock consecutive entries of one matrix.
template <typename scalar_t, typename index_t>
C10_LAUNCH_BOUNDS_1(kThreads)
__global__ void add_in_place_kernel(
    scalar_t* out,
    Addend<scalar_t, index_t> a,
    int blocks_per_matrix) {
  const int64_t batch = blockIdx.x / blocks_per_matrix;
  const int64_t first =
      blockIdx.x % blocks_per_matrix * int64_t{kEntriesPerBlock};
  a.select(batch);
  CUDA_KERNEL_ASSERT(a.crow[a.rows] <= a.nnz);
  const int64_t begin = std::max<int64_t>(first, a.crow[0]);
  const int64_t end = std::min<int64_t>(first + kEntriesPerBlock, a.crow[a.rows]);
  Search first_row{0, a.rows - 1, begin + 1};
  Search last_row{0, a.rows - 1, end};
  block_lower_bounds(a.crow + 1, first_row, last_row);
  for_each_entry(a, begin, end, first_row.begin, last_row.begin, [&](int64_t i, scalar_t value) {
    atomic_add(out + batch * a.numel(), i, a.numel(), value);
  });
}

// Each matrix of the result is cut into `per_matrix` tiles of `size` elements.
struct Tiling {
  int size, per_matrix;
};

// Neighbors run the same search for their common border, so each entry is
// assigned to exactly one tile. It lies inside that tile unless its row is
// unsorted and crosses a border.
template <typename scalar_t, typename index_t>
struct Tile {
  Addend<scalar_t, index_t> a;
  int64_t matrix_offset, begin, end;

  __device__ Tile(Addend<scalar_t, index_t> all, int index, Tiling tiling)
      : a(all),
        matrix_offset(index / tiling.per_matrix * a.numel()),
        begin(index % tiling.per_matrix * int64_t{tiling.size}),
        end(std::min(begin + tiling.size, a.numel())) {
    a.select(index / tiling.per_matrix);
  }

  __device__ bool contains(int64_t offset) const {
    return begin <= offset && offset < end;
  }

  // The search for the first entry at or after a place in the matrix.
  __device__ Search border(int64_t row, int64_t col) const {
    return {a.crow[row], a.crow[row + (col > 0)], col};
  }

  // The whole block calls it. All threads have done so before f is called.
  template <typename F>
  __device__ __forceinline__ void for_each(F f) const {
    const int64_t first_row = begin / a.cols;
    const int64_t end_row = end / a.cols;
    Search low = border(first_row, begin - first_row * a.cols);
    Search high = border(end_row, end - end_row * a.cols);
    const int64_t last_row = end_row - (high.key == 0);
    // This also brings the rows into the cache, all at once, for row_of.
    bool is_valid = 0 <= low.begin && high.end <= a.nnz;
    for (int64_t row = first_row + threadIdx.x; row <= last_row; row += kThreads) {
      is_valid &= a.crow[row] <= a.crow[row + 1];
    }
    is_valid = __syncthreads_and(is_valid);
    CUDA_KERNEL_ASSERT(is_valid);
    block_lower_bounds(a.col, low, high);
    for_each_entry(a, low.begin, high.begin, first_row, last_row, f);
  }
};

// out[i] = in[i * stride] for i < size, where stride is 0 or 1.
template <typename scalar_t>
__device__ __forceinline__ void block_copy(
    scalar_t* __restrict__ out,
    const scalar_t* __restrict__ in,
    int stride,
    int size) {
  constexpr int kWidth = kVectorBytes / sizeof(scalar_t);
  struct alignas(kVectorBytes) Vector {
    scalar_t items[kWidth];
  };
  const auto is_aligned = [](const void* pointer) {
    return reinterpret_cast<uintptr_t>(pointer) % sizeof(Vector) == 0;
  };
  const int vectors =
      is_aligned(out) && (stride == 0 || is_aligned(in)) ? size / kWidth : 0;
  if (stride == 0) {
    Vector same;
    for (scalar_t& item : same.items) {
      item = *in;
    }
    for (int i = threadIdx.x; i < vectors; i += kThreads) {
      reinterpret_cast<Vector*>(out)[i] = same;
    }
  } else {
#pragma unroll 4
    for (int i = threadIdx.x; i < vectors; i += kThreads) {
      reinterpret_cast<Vector*>(out)[i] = reinterpret_cast<const Vector*>(in)[i];
    }
  }
  for (int i = vectors * kWidth + threadIdx.x; i < size; i += kThreads) {
    out[i] = in[i * stride];
  }
}

// out = dense + a. A block sums a tile in shared memory, so that each element
// of dense is read once and each of out written once.
template <typename scalar_t, typename index_t>
C10_LAUNCH_BOUNDS_2(kThreads, 5)
__global__ void copy_and_add_kernel(
    scalar_t* out,
    const scalar_t* dense,
    int dense_stride,
    Addend<scalar_t, index_t> a,
    Tiling tiling,
    bool* needs_repair) {
  __shared__ uint4 storage[kTileBytes / sizeof(uint4)];
  scalar_t* sums = reinterpret_cast<scalar_t*>(storage);
  const Tile<scalar_t, index_t> tile(a, blockIdx.x, tiling);
  const int64_t offset = tile.matrix_offset + tile.begin;
  const int size = tile.end - tile.begin;
  block_copy(sums, dense + offset * dense_stride, dense_stride, size);
  bool left_out = false;
  tile.for_each([&](int64_t i, scalar_t value) {
    if (tile.contains(i)) {
      atomic_add(sums, i - tile.begin, size, value);
    } else {
      left_out = true;
    }
  });
  left_out = __syncthreads_or(left_out);
  block_copy(out + offset, sums, 1, size);
  if (threadIdx.x == 0 && needs_repair != nullptr) {
    needs_repair[blockIdx.x] = left_out;
  }
}

// Adds the entries that lie outside their tiles, now that all tiles are written.
template <typename scalar_t, typename index_t>
C10_LAUNCH_BOUNDS_1(kThreads)
__global__ void repair_kernel(
    scalar_t* out,
    Addend<scalar_t, index_t> a,
    Tiling tiling,
    const bool* needs_repair) {
  const int64_t first = blockIdx.x * kTilesPerRepairBlock;
  const int64_t end =
      std::min(first + kTilesPerRepairBlock, a.batches * tiling.per_matrix);
  for (int64_t index = first; index < end; ++index) {
    if (needs_repair[index]) {
      const Tile<scalar_t, index_t> tile(a, index, tiling);
      tile.for_each([&](int64_t i, scalar_t value) {
        if (!tile.contains(i)) {
          atomic_add(out + tile.matrix_offset, i, a.numel(), value);
        }
      });
    }
  }
}

template <typename scalar_t, typename index_t>
void add_in_place(const Tensor& out, const Addend<scalar_t, index_t>& a) {
  const int64_t per_matrix = ceil_div<int64_t>(a.nnz, kEntriesPerBlock);
  const int blocks = c10::checked_convert<int>(a.batches * per_matrix, "int");
  add_in_place_kernel<<<blocks, kThreads, 0, at::cuda::getCurrentCUDAStream()>>>(
      out.mutable_data_ptr<scalar_t>(), a, per_matrix);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

// dense is contiguous, or one element that was expanded. a is CSR.
template <typename scalar_t, typename index_t>
void copy_and_add(
    const Tensor& out,
    const Tensor& dense,
    const Addend<scalar_t, index_t>& a) {
  // Tiles of whole rows need neither searches nor repairs.
  constexpr int64_t kCapacity = kTileBytes / sizeof(scalar_t);
  const int64_t unit = std::lcm(a.cols, int64_t{kVectorBytes / sizeof(scalar_t)});
  const bool whole_rows = unit <= kCapacity;
  const int64_t size = whole_rows ? kCapacity / unit * unit : kCapacity;
  const int64_t per_matrix = ceil_div(a.numel(), size);
  const int tiles = c10::checked_convert<int>(a.batches * per_matrix, "int");
  const Tiling tiling{static_cast<int>(size), static_cast<int>(per_matrix)};
  const Tensor flags = whole_rows ? Tensor() : out.new_empty({tiles}, kBool);
  bool* needs_repair = whole_rows ? nullptr : flags.mutable_data_ptr<bool>();
  const auto stream = at::cuda::getCurrentCUDAStream();
  copy_and_add_kernel<<<tiles, kThreads, 0, stream>>>(
      out.mutable_data_ptr<scalar_t>(),
      dense.const_data_ptr<scalar_t>(),
      /*dense_stride=*/dense.is_contiguous() ? 1 : 0,
      a,
      tiling,
      needs_repair);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  if (!whole_rows) {
    repair_kernel<<<ceil_div(tiles, kTilesPerRepairBlock), kThreads, 0, stream>>>(
        out.mutable_data_ptr<scalar_t>(), a, tiling, needs_repair);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
}

} // namespace at::native::csr_add
