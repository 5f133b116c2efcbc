// The ways to lay a group's threads over the output's columns. Each says what is staged in shared
// memory for an entry, and how a thread loads its part of that entry's row of `b`.
#pragma once

#include "aten_csr/kernels/mm_reduce.cuh"

namespace aten_csr::kernels {

// Hides how `value` was computed. The compiler then neither recomputes it in a loop, nor holds results that
// follow from it in registers across one.
template <typename T>
__device__ __forceinline__ T* opaque(T* value) {
  asm volatile("" : "+l"(value));
  __builtin_assume(__isGlobal(value));
  return value;
}

__device__ __forceinline__ unsigned opaque(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ __forceinline__ int64_t opaque(int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}

// One load, where the compiler would take a field at a time.
template <typename T>
__device__ __forceinline__ T load_whole(const T* from) {
  if constexpr (sizeof(T) <= kPackBytes)
    return bit_cast<T>(*reinterpret_cast<const Bits<sizeof(T)>*>(from));
  else
    return *from;
}

// A block's place in a grid with `count` blocks for each slab. All blocks of a slab run before the next slab,
// so that its columns of `b` stay in L2.
struct BlockPlace {
  unsigned index, matrix;
  int64_t slab;  // Counted in slabs as wide as this one.
  int group_log2;

  __device__ __forceinline__ BlockPlace(unsigned count, const MmLaunch& config) {
    const unsigned block = opaque(blockIdx.x), sweep = block / count, slabs = config.slabs;
    index = block - sweep * count, matrix = sweep / slabs;
    const unsigned own = sweep - matrix * slabs;
    group_log2 = own + 1 == slabs ? config.last_group_log2 : config.group_log2;
    slab = int64_t{own} << (config.group_log2 - group_log2);
  }
};

// A thread's part of one output row: `count` columns, `step` apart, from `first`.
template <typename Reducer_, int kColumns_, bool kAdjacent>
struct Columns {
  using Reducer = Reducer_;
  using T = typename Reducer::Element;
  using State = typename Reducer::State;
  static constexpr int kColumns = kColumns_;
  static constexpr bool kIsAdjacent = kAdjacent;

  struct alignas(std::min<int>(sizeof(State) * kColumns, kPackBytes)) Partial {
    State states[kColumns];

    __device__ static Partial identity() {
      Partial partial;
#pragma unroll
      for (State& state : partial.states) state = Reducer::identity();
      return partial;
    }
    __device__ void merge(const Partial& other) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) states[j] = Reducer::merge(states[j], other.states[j]);
    }
  };

  int64_t matrix, first;
  int step, count;

  __device__ Columns(const Product& p, int64_t matrix, int64_t slab, int group_log2) : matrix(matrix) {
    const int member = opaque(threadIdx.x) & ((1 << group_log2) - 1);
    step = kAdjacent ? 1 : 1 << group_log2;
    first = (slab << group_log2) * kColumns + (kAdjacent ? member * kColumns : member);
    const int64_t left = (p.n - first + step - 1) >> (kAdjacent ? 0 : group_log2);
    count = kColumns == 1 ? 1 : larger<int64_t>(0, smaller<int64_t>(left, kColumns));
  }

  __device__ __forceinline__ void write(const TypedProduct<T>& p, int64_t row, Partial partial) const {
    if (count == 0) return;
    T results[kColumns];
    Reducer::finish(p, matrix, row, first, step, count, partial.states, results);
    store(p, p.out.template at<T>(matrix, row, first), results, p.out.col_stride);
  }

  __device__ __forceinline__ void store(const TypedProduct<T>& p, T* out, const T (&results)[kColumns],
                                        int64_t col_stride) const {
    if constexpr (kAdjacent && kColumns > 1) {
      using Whole = Bits<sizeof(results)>;
      if (p.packs_out) return store_streaming(reinterpret_cast<Whole*>(out), bit_cast<Whole>(results));
    }
    // Without a running pointer, the compiler would hold every multiple of the stride.
#pragma unroll
    for (int j = 0; j < kColumns; ++j, out += step * col_stride) {
      if (j < count) *out = results[j];
    }
  }

  __device__ __forceinline__ void save(State* row_states, const Partial& partial) const {
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      if (j < count) row_states[first + j * step] = partial.states[j];
    }
  }
};

// With one column, the thread that stages an entry also fetches its element of `b`.
template <typename T>
struct SingleLanes : Columns<Summing<T>, 1, true> {
  using Base = Columns<Summing<T>, 1, true>;
  using Entry = Acc<T>;

  const char* b;

  __device__ SingleLanes(const Product& p, int64_t matrix, int64_t, int)
      : Base(p, matrix, 0, 0), b(reinterpret_cast<const char*>(p.b.at<T>(matrix, 0))) {}

  __device__ Entry stage(const Product& p, int64_t col, T value) const {
    const uint64_t offset =
        uint64_t{static_cast<uint32_t>(col)} * static_cast<uint32_t>(p.b.row_stride * sizeof(T));
    return widen(value) * widen(load_cached(reinterpret_cast<const T*>(b + offset)));
  }
};

// With a ragged last pack, the rows of `b` must be padded.
template <typename T, int kBytes = kPackBytes>
struct PackedLanes : Columns<Summing<T>, kBytes / sizeof(T), true> {
  static constexpr int kSize = kBytes / sizeof(T);
  using Loaded = Bits<kBytes>;
  struct alignas(2 * sizeof(Acc<T>)) Entry {
    Acc<T> factor;
    uint32_t offset;  // In packs.
  };

  const Loaded* b;

  // A thread past the last column reads the first, so that the loop needs no test for it.
  __device__ PackedLanes(const Product& p, int64_t matrix, int64_t slab, int group_log2)
      : Columns<Summing<T>, kSize, true>(p, matrix, slab, group_log2),
        b(opaque(reinterpret_cast<const Loaded*>(
            p.b.at<T>(matrix, 0) + (this->count > 0 ? this->first : (slab << group_log2) * kSize)))) {}

  __device__ Entry stage(const Product& p, int64_t col, T value) const {
    return {widen(value), static_cast<uint32_t>(col) * static_cast<uint32_t>(p.b.row_stride / kSize)};
  }

  __device__ __forceinline__ Loaded load(uint32_t offset) const { return __ldca(b + offset); }

  __device__ __forceinline__ static void add(Acc<T>& sum, Acc<T> factor, const Loaded& row, int j, int64_t) {
    sum = multiply_add(factor, widen_element<T>(row, j), sum);
  }
};

template <typename Reducer>
struct SpreadLanes : Columns<Reducer, kSpreadColumns, false> {
  using T = typename Reducer::Element;
  struct Loaded {
    T items[kSpreadColumns];
  };
  struct alignas(kPackBytes) Entry {
    Acc<T> factor;
    int64_t offset;  // In bytes.
  };

  const char* b;
  int64_t step_bytes;

  __device__ SpreadLanes(const Product& p, int64_t matrix, int64_t slab, int group_log2)
      : Columns<Reducer, kSpreadColumns, false>(p, matrix, slab, group_log2),
        b(opaque(reinterpret_cast<const char*>(p.b.at<T>(matrix, 0, this->first)))),
        step_bytes(opaque(this->step * p.b.col_stride * int64_t{sizeof(T)})) {}

  __device__ Entry stage(const Product& p, int64_t col, T value) const {
    return {Reducer::factor(p, value), col * p.b.row_stride * static_cast<int64_t>(sizeof(T))};
  }

  __device__ __forceinline__ Loaded load(int64_t offset) const {
    const char* from = b + offset;
    Loaded row;
#pragma unroll
    for (int j = 0; j < kSpreadColumns; ++j)
      row.items[j] = j < this->count ? load_cached(reinterpret_cast<const T*>(from + j * step_bytes)) : T{};
    return row;
  }

  __device__ __forceinline__ static void add(typename Reducer::State& state, Acc<T> factor, const Loaded& row,
                                             int j, int64_t entry) {
    Reducer::add(state, factor, row.items[j], entry);
  }
};

// kStepEntries staged entries, and a thread's part of their rows of `b`.
template <typename Lanes>
struct Step {
  using Entry = typename Lanes::Entry;

  Entry entries[kStepEntries];
  typename Lanes::Loaded rows[kStepEntries];

  // Only the first `size` entries count, which is at least one.
  __device__ __forceinline__ Step(const Lanes& lanes, const Entry* staged, int size) {
#pragma unroll
    for (int u = 0; u < kStepEntries; ++u) {
      entries[u] = load_whole(staged + u);
      // Loading a row again costs less than a branch.
      rows[u] = lanes.load(u == 0 || u < size ? entries[u].offset : entries[0].offset);
    }
  }

  // Adds each entry `u` for which is_chosen(u). The step's first is the matrix's entry `first`.
  template <typename IsChosen>
  __device__ __forceinline__ void add(typename Lanes::Partial& partial, int64_t first,
                                      IsChosen is_chosen) const {
#pragma unroll
    for (int u = 0; u < kStepEntries; ++u) {
      if (!is_chosen(u)) continue;
#pragma unroll
      for (int j = 0; j < Lanes::kColumns; ++j)
        Lanes::add(partial.states[j], entries[u].factor, rows[u], j, first + u);
    }
  }
};

// Gives each group of a team the sum of all of them. The whole warp calls it.
template <typename Partial>
__device__ __forceinline__ void merge_team(Partial& partial, int group_log2, int team_log2) {
  for (int distance = 1 << group_log2; distance < 1 << team_log2; distance *= 2)
    partial.merge(shuffle(partial, lane_id() ^ distance));
}

// Reads `count` entries from `first` on, of which this thread takes kBatch: `start`, `start + stride`, ...
// Those past `count` get column 0. A bad column clears `valid`, and the whole batch then gets column 0.
template <int kBatch, typename Lanes>
__device__ __forceinline__ void stage_entries(const Product& p, const Lanes& lanes, int64_t first, int count,
                                              int start, int stride, bool& valid,
                                              typename Lanes::Entry (&staged)[kBatch]) {
  using T = typename Lanes::T;
  const T* own_values = p.a.values_of<T>(lanes.matrix) + first + start;
  const int left = count - start;
  (p.a.col_of(lanes.matrix) + (first + start)).visit([&](auto* own_cols) {
    std::decay_t<decltype(*own_cols)> cols[kBatch];
    T values[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) cols[u] = u * stride < left ? load_streaming(own_cols + u * stride) : 0;
#pragma unroll
    for (int u = 0; u < kBatch; ++u)
      values[u] = u * stride < left ? load_streaming(own_values + u * stride) : T{};
    // One range check for the batch, so that the compiler puts no load from `b` between the loads above.
    bool inside = true;
#pragma unroll
    for (int u = 0; u < kBatch; ++u) inside &= in_range(cols[u], p.a.cols);
    valid &= inside;
#pragma unroll
    for (int u = 0; u < kBatch; ++u) staged[u] = lanes.stage(p, inside ? cols[u] : 0, values[u]);
  });
}

// Calls f(Tag<Lanes>{}) for a sum or mean of real floats.
template <typename F>
void dispatch_real_sums(const Product& p, const MmLaunch& config, F f) {
  dispatch_real_floats(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if (config.lanes == MmLanes::Single) return f(Tag<SingleLanes<T>>{});
    if constexpr (std::is_same_v<T, float>) {
      if (config.lanes == MmLanes::Pair) return f(Tag<PackedLanes<T, 2 * sizeof(T)>>{});
    }
    if (config.lanes == MmLanes::Packed) return f(Tag<PackedLanes<T>>{});
    f(Tag<SpreadLanes<Summing<T>>>{});
  });
}

}  // namespace aten_csr::kernels
