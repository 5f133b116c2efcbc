// How a row's products are combined, and how the result becomes an element of the output.
#pragma once

#include "aten_csr/kernels/device.cuh"
#include "aten_csr/kernels/mm.h"
#include "aten_csr/kernels/numeric.cuh"

namespace aten_csr::kernels {

template <typename T>
struct TypedProduct : Product {
  Acc<T> alpha_value, beta_value;
  bool scales_product, scales_c, packs_out;

  explicit TypedProduct(const Product& p)
      : Product(p),
        alpha_value(number_as<Acc<T>>(p.alpha)),
        beta_value(number_as<Acc<T>>(p.beta)),
        scales_product(!p.alpha.is_one()),
        scales_c(!p.beta.is_one()),
        packs_out(has_packed_rows(p.out, p.n, sizeof(T))) {}

  __device__ int64_t row_length(int64_t matrix, int64_t row) const {
    const IndexArray crow = a.crow_of(matrix);
    return crow[row + 1] - crow[row];
  }
};

// Element `j` of the elements of type T that one load has brought.
template <typename T, typename Loaded>
__device__ __forceinline__ Acc<T> widen_element(const Loaded& loaded, int j) {
  // For bfloat16 this is one instruction, where `widen` takes two for the upper half of a word.
  constexpr bool kByWords = std::is_same_v<T, __nv_bfloat16>;
  using Part = std::conditional_t<kByWords, uint32_t, T>;
  struct Parts {
    Part items[sizeof(Loaded) / sizeof(Part)];
  };
  const Part part = bit_cast<Parts>(loaded).items[kByWords ? j / 2 : j];
  if constexpr (kByWords) {
    return __uint_as_float(j % 2 == 0 ? part << 16 : part & 0xffff0000);
  } else {
    return widen(part);
  }
}

// Sum and mean.
template <typename T>
struct Summing {
  using Element = T;
  using State = Acc<T>;

  __device__ static State identity() { return State{}; }
  __device__ static Acc<T> factor(const Product&, T value) { return widen(value); }
  __device__ static void add(State& state, Acc<T> factor, T b, int64_t) {
    state = multiply_add(factor, widen(b), state);
  }
  __device__ static State merge(State a, State b) { return a + b; }

  // Turns a row's `states`, at columns `step` apart, into its results. Those past `count` are not used.
  template <int kCount>
  __device__ __forceinline__ static void finish(const TypedProduct<T>& p, int64_t matrix, int64_t row,
                                                int64_t col, int step, int count, State (&states)[kCount],
                                                T (&results)[kCount]) {
    if constexpr (!std::is_integral_v<T>) {
      if (p.reduction == Reduction::Mean) {
        const int64_t length = larger<int64_t>(p.row_length(matrix, row), 1);
#pragma unroll
        for (State& state : states) state = state / length;
      }
    }
    if (p.scales_product) {
#pragma unroll
      for (State& state : states) state = p.alpha_value * state;
    }
    if (p.c.data != nullptr) {
      const T* c = p.c.template at<T>(matrix, row, col);
#pragma unroll
      for (int j = 0; j < kCount; ++j, c += step * p.c.col_stride) {
        if (j >= count) continue;
        const State addend = widen(*c);
        states[j] =
            kIsComplex<T> && !p.scales_c ? addend + states[j] : multiply_add(p.beta_value, addend, states[j]);
      }
    }
#pragma unroll
    for (int j = 0; j < kCount; ++j) results[j] = narrow<T>(states[j]);
  }
};

// Amax, and amin as the negated amax of the negated products. The first of equals wins, and the last NaN.
template <typename T>
struct Maximising {
  using Element = T;
  struct State {
    Acc<T> value;
    int64_t entry;
  };

  __device__ static State identity() { return {-INFINITY, -1}; }
  __device__ static Acc<T> factor(const Product& p, T value) {
    return p.reduction == Reduction::Amin ? -widen(value) : widen(value);
  }
  __device__ static void add(State& state, Acc<T> factor, T b, int64_t entry) {
    const Acc<T> value = factor * widen(b);
    if (value > state.value || isnan(value)) state = {value, entry};
  }
  __device__ static State merge(State a, State b) {
    if (isnan(b.value)) return isnan(a.value) && a.entry > b.entry ? a : b;
    return b.value > a.value || (b.value == a.value && b.entry < a.entry) ? b : a;
  }

  template <int kCount>
  __device__ __forceinline__ static void finish(const TypedProduct<T>& p, int64_t matrix, int64_t row,
                                                int64_t col, int step, int count, State (&states)[kCount],
                                                T (&results)[kCount]) {
    const bool is_empty = p.row_length(matrix, row) == 0;
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const State& best = states[j];
      results[j] = narrow<T>(is_empty ? 0 : p.reduction == Reduction::Amin ? -best.value : best.value);
      if (j < count && p.winners.data != nullptr) {
        p.winners.set((matrix * p.a.rows + row) * p.winners_stride + col + j * step,
                      best.entry < 0 ? p.a.nnz : best.entry);
      }
    }
  }
};

}  // namespace aten_csr::kernels
