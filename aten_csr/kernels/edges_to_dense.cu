#include "aten_csr/kernels/balance.cuh"
#include "aten_csr/kernels/edges_to_dense.h"
#include "aten_csr/kernels/numeric.cuh"

namespace aten_csr::kernels {
namespace {

__global__ void __launch_bounds__(kThreads)
    flatten_kernel(const __grid_constant__ Edges edges, IndexArray offsets) {
  bool valid = true;
  for (int64_t e = grid_thread(); e < edges.count; e += grid_threads()) {
    int64_t offset = 0;
    for (int d = 0; d < edges.dims; ++d) {
      const int64_t i = edges.index[e * edges.edge_stride + d * edges.dim_stride];
      valid &= in_range(i, edges.sizes[d]);
      offset = valid ? offset * edges.sizes[d] + i : 0;
    }
    offsets.set(e, offset);
  }
  if (!valid) {
    __assert_fail(
        "edges_to_dense: an index is out of range; the same call with the index on the host names it, as "
        "torch_csr.validate does for a matrix",
        __FILE__, __LINE__, "torch_csr");
  }
}

template <typename T>
__device__ __forceinline__ Acc<T> combine(const Runs& runs, Acc<T> so_far, Acc<T> value) {
  if (runs.reduction == Reduction::Sum || runs.reduction == Reduction::Mean) return so_far + value;
  const bool wants_larger = runs.reduction == Reduction::Amax;
  if constexpr (std::is_integral_v<Acc<T>>) {
    // Integers come as unsigned. With the sign bit flipped, signed ones compare in the same way.
    const Acc<T> flip = runs.is_signed ? Acc<T>{1} << (8 * sizeof(T) - 1) : 0;
    return ((value ^ flip) > (so_far ^ flip)) == wants_larger ? value : so_far;
  } else {
    return isnan(value) || (wants_larger ? value > so_far : value < so_far) ? value : so_far;
  }
}

// One thread takes a run in order, which gives the bits that the CPU gives.
template <typename T>
__device__ __forceinline__ T reduce_run(const Runs& runs, int64_t begin, int64_t slot, int64_t k,
                                        bool& valid) {
  constexpr int kUnroll = 8;
  const auto value_at = [&](int64_t i) {
    const int64_t edge = runs.order[i];
    valid &= in_range(edge, runs.count);
    return static_cast<const T*>(runs.values)[(in_range(edge, runs.count) ? edge : 0) * runs.inner + k];
  };
  int64_t reach = 1;
  while (begin + reach < runs.count && runs.slots[begin + reach] == slot) reach *= 2;
  if (reach == 1) return value_at(begin);
  const int64_t end = first_past(begin + reach / 2 + 1, smaller(begin + reach, runs.count),
                                 [&](int64_t i) { return runs.slots[i] != slot; });

  Acc<T> result = widen(value_at(begin));
  for (int64_t base = begin + 1; base < end; base += kUnroll) {
    T items[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) items[u] = value_at(smaller(base + u, end - 1));
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (base + u < end) result = combine<T>(runs, result, widen(items[u]));
    }
  }
  if constexpr (std::is_floating_point_v<Acc<T>>) {
    if (runs.reduction == Reduction::Mean) result /= static_cast<Acc<T>>(end - begin);
  }
  return narrow<T>(result);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) reduce_runs_kernel(const __grid_constant__ Runs runs) {
  const int64_t item = grid_thread();
  if (item >= runs.count * runs.inner) return;
  const int64_t i = runs.inner == 1 ? item : item / runs.inner, k = item - i * runs.inner;
  const int64_t slot = runs.slots[i];
  bool valid = in_range(slot, runs.out_rows);
  T* out = static_cast<T*>(runs.out);
  if (valid && runs.order == nullptr) {
    out[slot * runs.inner + k] = static_cast<const T*>(runs.values)[item];
  } else if (valid && (i == 0 || runs.slots[i - 1] != slot)) {
    out[slot * runs.inner + k] = reduce_run<T>(runs, i, slot, k, valid);
  }
  assert_indices(valid);
}

}  // namespace

void flatten_edges(const Edges& edges, IndexArray offsets, const Queue& queue) {
  flatten_kernel<<<striding_grid(edges.count, queue), kThreads, 0, queue.stream>>>(edges, offsets);
}

void reduce_runs(const Runs& runs, Dtype dtype, const Queue& queue) {
  const unsigned blocks = grid_size(ceil_div(runs.count * runs.inner, kThreads));
  dispatch_all(dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if constexpr (kIsComplex<T>) {
      throw std::invalid_argument("torch_csr: reduce_runs takes complex numbers as pairs of real ones");
    } else {
      reduce_runs_kernel<T><<<blocks, kThreads, 0, queue.stream>>>(runs);
    }
  });
}

}  // namespace aten_csr::kernels
