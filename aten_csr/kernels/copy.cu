#include "aten_csr/kernels/balance.cuh"
#include "aten_csr/kernels/copy.h"

namespace aten_csr::kernels {
namespace {

// A block transposes a square tile through shared memory, so that both reads and writes are coalesced.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    repack_kernel(const Strided x, int64_t rows, int64_t cols, const Strided out) {
  __shared__ T square[kWarp][kWarp + 1];
  const unsigned across = ceil_div(cols, kWarp), down = ceil_div(rows, kWarp);
  const int64_t col = int64_t{blockIdx.x % across} * kWarp, row = int64_t{blockIdx.x / across % down} * kWarp;
  const int64_t matrix = blockIdx.x / across / down;
  const int lane = lane_id();
#pragma unroll
  for (int step = 0; step < kWarp; step += kThreads / kWarp) {
    const int i = step + warp_id();
    if (row + lane < rows && col + i < cols) square[i][lane] = *x.at<T>(matrix, row + lane, col + i);
  }
  __syncthreads();
#pragma unroll
  for (int step = 0; step < kWarp; step += kThreads / kWarp) {
    const int i = step + warp_id();
    if (row + i < rows && col + lane < cols) *out.at<T>(matrix, row + i, col + lane) = square[lane][i];
  }
}

// A thread writes one pack. A matrix has `packs` of them, which is less than 2³².
template <typename T>
__global__ void __launch_bounds__(kThreads)
    pad_rows_kernel(const Strided x, int64_t cols, unsigned packs, unsigned row_packs, Pack<T>* out) {
  const unsigned blocks = ceil_div(packs, kThreads), matrix = blockIdx.x / blocks;
  const unsigned index = blockIdx.x % blocks * kThreads + threadIdx.x;
  if (index >= packs) return;
  const int64_t first = int64_t{index % row_packs} * Pack<T>::kSize;
  const T* from = x.at<T>(matrix, index / row_packs, first);
  Pack<T> pack;
#pragma unroll
  for (int j = 0; j < Pack<T>::kSize; ++j) pack.items[j] = first + j < cols ? from[j * x.col_stride] : T{};
  *reinterpret_cast<uint4*>(out + (int64_t{matrix} * packs + index)) = bit_cast<uint4>(pack);
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    gather_kernel(const Csr a, const Strided x, int tile_entries, T* out) {
  for_each_value(
      a, tile_entries, [&](const Place& at) { return *x.at<T>(at.matrix, at.row, at.col, at.k); },
      [&](const Place& at, T value) { out[(at.matrix * a.nnz + at.entry) * a.inner + at.k] = value; });
  assert_rows(a);
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    permute_kernel(const Csr a, int64_t count, IndexArray order, int64_t order_stride, T* out) {
  for (int64_t i = grid_thread(); i < count; i += grid_threads()) {
    const int64_t matrix = i / a.nnz;
    out[i] = a.values_of<T>(matrix)[order[matrix * order_stride + i % a.nnz]];
  }
}

}  // namespace

void repack(const Strided& x, int64_t batch, int64_t rows, int64_t cols, int bytes, const Strided& out,
            const Queue& queue) {
  const unsigned blocks = grid_size(batch * ceil_div(rows, kWarp) * ceil_div(cols, kWarp));
  dispatch_bits(bytes, [&](auto bits) {
    repack_kernel<decltype(bits)><<<blocks, kThreads, 0, queue.stream>>>(x, rows, cols, out);
  });
}

void pad_rows(const Strided& x, int64_t batch, int64_t rows, int64_t cols, int64_t stride, int bytes,
              void* out, const Queue& queue) {
  const int64_t row_packs = stride * bytes / kPackBytes, packs = grid_size(rows * row_packs);
  dispatch_bits(bytes, [&](auto bits) {
    pad_rows_kernel<<<grid_size(batch * ceil_div(packs, kThreads)), kThreads, 0, queue.stream>>>(
        x, cols, packs, row_packs, static_cast<Pack<decltype(bits)>*>(out));
  });
}

void gather(const Csr& pattern, const Strided& x, int bytes, void* out, const Queue& queue) {
  const int tile_entries = choose_tile_entries(pattern, queue);
  const unsigned blocks = grid_size(count_entry_tiles(pattern, tile_entries));
  dispatch_bits(bytes, [&](auto bits) {
    gather_kernel<<<blocks, kThreads, 0, queue.stream>>>(pattern, x, tile_entries,
                                                         static_cast<decltype(bits)*>(out));
  });
}

void permute_values(const Csr& a, int64_t matrices, IndexArray order, int64_t order_stride, int bytes,
                    void* out, const Queue& queue) {
  const int64_t count = matrices * a.nnz;
  dispatch_bits(bytes, [&](auto bits) {
    permute_kernel<<<striding_grid(count, queue), kThreads, 0, queue.stream>>>(
        a, count, order, order_stride, static_cast<decltype(bits)*>(out));
  });
}

}  // namespace aten_csr::kernels
