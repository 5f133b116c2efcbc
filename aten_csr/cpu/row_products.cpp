#include "aten_csr/cpu/row_products.h"

#include <limits>

#include "aten_csr/cpu/dtypes.h"
#include "aten_csr/cpu/simd.h"

namespace aten_csr::cpu {
namespace {

struct Sum {
  static constexpr int kMaxVectors = 8;
  static constexpr bool kAnyOrder = true;

  template <typename Acc>
  Acc start(bool /*empty*/) const {
    return 0;
  }
  template <int Bytes, typename V, typename Acc>
  void fold(V& sum, Acc value, const V& factor) const {
    sum += value * factor;
  }
  template <typename V>
  void finish(V&) const {}
};

// Amin is Amax of the negated products, negated again.
template <typename Acc>
struct Extreme {
  static constexpr int kMaxVectors = 4;
  static constexpr bool kAnyOrder = false;
  Acc sign;

  template <typename>
  Acc start(bool empty) const {
    return empty ? sign * 0 : -std::numeric_limits<Acc>::infinity();
  }
  template <int Bytes, typename V>
  void fold(V& best, Acc value, const V& factor) const {
    const V product = sign * value * factor;
    keep_larger(Constant<Bytes>{}, best, product);
  }
  template <typename V>
  void finish(V& best) const {
    best *= sign;
  }
};

// Reduces the columns [first, first + count) in `Vectors` registers. If `count` does not fill them, the last
// overlaps the one before it, so there is no remainder loop.
template <int Bytes, int Lanes, int Vectors, typename T, typename Reduction, typename Columns>
void reduce_in_registers(const RowProducts& job, const Reduction reduction, const Columns col, int64_t first,
                         int64_t count) {
  using Acc = Accumulator<T>;
  using V = Vector<Acc, Lanes>;
  // Independent sums hide the latency of an addition.
  constexpr int kChains = Vectors == 1 && Reduction::kAnyOrder ? 4 : 1;
  constexpr int64_t kSpan = Vectors * Lanes * sizeof(T), kAhead = Vectors <= 2 ? 16 : 8;
  const Piece piece = job.piece;
  const IndexArray crow = crow_of(job.a, piece.matrix);
  const ColumnCheck checked(job.a);
  const T *values = values_of<T>(job.a, job.piece.matrix), *b = static_cast<const T*>(job.b) + first;
  const int64_t b_stride = job.b_stride, results_stride = job.results_stride, last = count - Lanes;
  const int64_t prefetch_end = job.prefetch ? job.a.nnz - kAhead : 0;
  Acc* results = static_cast<Acc*>(job.results) + first;
  const auto offset = [=](int vector) { return vector == Vectors - 1 && vector > 0 ? last : vector * Lanes; };

  const auto fold_entry = [&](V* partial, int64_t entry) {
    if (Lanes > 1 && entry < prefetch_end) {
      const uint64_t ahead = static_cast<uint64_t>(col[entry + kAhead]) * b_stride * sizeof(T);
#pragma GCC unroll 8
      for (int64_t byte = 0; byte < kSpan; byte += kCacheLine) prefetch(b, ahead + byte);
    }
    const T* b_row = b + checked(col[entry]) * b_stride;
    Acc value;
    load<Bytes>(value, values + entry);
#pragma GCC unroll 8
    for (int vector = 0; vector < Vectors; ++vector) {
      V factor;
      load<Bytes>(factor, b_row + offset(vector));
      reduction.template fold<Bytes>(partial[vector], value, factor);
    }
  };

  int64_t entry = piece.entry_begin;
  for (int64_t row = piece.row_begin; row < piece.row_end; ++row, results += results_stride) {
    const int64_t stop = piece.clip_end(crow[row + 1]);
    V partial[kChains * Vectors];
#pragma GCC unroll 8
    for (V& vector : partial) vector = reduction.template start<Acc>(entry == stop) - V{};
    for (; entry + kChains <= stop; entry += kChains) {
#pragma GCC unroll 4
      for (int chain = 0; chain < kChains; ++chain) fold_entry(partial + chain, entry + chain);
    }
    if constexpr (kChains == 4) {
#pragma GCC unroll 1
      for (; entry < stop; ++entry) fold_entry(partial, entry);
      partial[0] += partial[1] + (partial[2] + partial[3]);
    }
#pragma GCC unroll 8
    for (int vector = 0; vector < Vectors; ++vector) {
      V result = partial[vector];
      reduction.finish(result);
      std::memcpy(results + offset(vector), &result, sizeof(V));
    }
  }
}

// Picks the widest vector that `count` columns fill, and the fewest of them that cover those.
template <int Bytes, int Lanes, int Vectors, typename T, typename Reduction, typename Columns>
void reduce_columns(const RowProducts& job, Reduction reduction, Columns col, int64_t first, int64_t count) {
  if constexpr (Lanes > 1 && Vectors == 1) {
    if (count < Lanes) return reduce_columns<Bytes, Lanes / 2, 1, T>(job, reduction, col, first, count);
  }
  constexpr int kMost = Lanes * sizeof(Accumulator<T>) == Bytes ? Reduction::kMaxVectors : std::min(Lanes, 2);
  if constexpr (Vectors < kMost) {
    if (count > Lanes * Vectors)
      return reduce_columns<Bytes, Lanes, Vectors + 1, T>(job, reduction, col, first, count);
  }
  reduce_in_registers<Bytes, Lanes, Vectors, T>(job, reduction, col, first, count);
}

template <typename T, typename Reduction, typename Columns>
void reduce_reals(const RowProducts& job, Reduction reduction, Columns col) {
  vectorized([&](auto bytes) {
    constexpr int kBytes = decltype(bytes)::value, kLanes = kBytes / sizeof(Accumulator<T>);
    for (int64_t first = 0, count = 0; first < job.width; first += count) {
      const int64_t left = job.width - first;
      count = std::min<int64_t>(left, Reduction::kMaxVectors * kLanes);
      if (left > count && left < count + kLanes) count /= 2;  // Leave the next round a full vector.
      reduce_columns<kBytes, kLanes, 1, T>(job, reduction, col, first, count);
    }
  });
}

// For results that stay in memory. Calls `start(offset of the results, whether the row is empty)` for each
// row, and then `fold(that offset, entry, value, row of b)` for each of its entries.
template <typename T, typename Start, typename Fold>
void fold_rows(const RowProducts job, const Start start, const Fold fold) {
  constexpr int64_t kAhead = 8, kMostBytes = 512;
  const IndexArray crow = crow_of(job.a, job.piece.matrix), col = col_of(job.a, job.piece.matrix);
  const ColumnCheck checked(job.a);
  const T *values = values_of<T>(job.a, job.piece.matrix), *b = static_cast<const T*>(job.b);
  const int64_t span = job.prefetch ? std::min<int64_t>(job.width * sizeof(T), kMostBytes) : 0;
  for (int64_t row = job.piece.row_begin; row < job.piece.row_end; ++row) {
    const int64_t offset = (row - job.piece.row_begin) * job.results_stride;
    const int64_t begin = job.piece.clip_begin(crow[row]), end = job.piece.clip_end(crow[row + 1]);
    start(offset, begin == end);
    for (int64_t entry = begin; entry < end; ++entry) {
      const uint64_t ahead = col[std::min(entry + kAhead, job.a.nnz - 1)];
      for (int64_t byte = 0; byte < span; byte += kCacheLine)
        prefetch(b, ahead * job.b_stride * sizeof(T) + byte);
      fold(offset, entry, Accumulator<T>(values[entry]), b + checked(col[entry]) * job.b_stride);
    }
  }
}

template <typename T>
void sum_in_memory(const RowProducts& job) {
  using Acc = Accumulator<T>;
  Acc* results = static_cast<Acc*>(job.results);
  const int64_t width = job.width;
  fold_rows<T>(
      job, [=](int64_t offset, bool) { std::fill_n(results + offset, width, Acc(0)); },
      [=](int64_t offset, int64_t, Acc value, const T* __restrict b_row) {
        Acc* __restrict sums = results + offset;
        for (int64_t i = 0; i < width; ++i) sums[i] += value * Acc(b_row[i]);
      });
}

template <typename T>
void find_winners(const RowProducts& job, Accumulator<T> sign, int64_t* winners) {
  using Acc = Accumulator<T>;
  Acc* results = static_cast<Acc*>(job.results);
  const int64_t width = job.width;
  fold_rows<T>(
      job,
      [=](int64_t offset, bool empty) {
        std::fill_n(results + offset, width, empty ? 0 : -sign * std::numeric_limits<Acc>::infinity());
        std::fill_n(winners + offset, width, job.a.nnz);
      },
      [=](int64_t offset, int64_t entry, Acc value, const T* __restrict b_row) {
        Acc* __restrict best = results + offset;
        int64_t* __restrict won = winners + offset;
        for (int64_t i = 0; i < width; ++i) {
          const Acc product = value * Acc(b_row[i]);
          const bool wins = (sign * product > sign * best[i]) | (product != product);
          won[i] = wins ? entry : won[i];
          best[i] = wins ? product : best[i];
        }
      });
}

}  // namespace

void sum_rows(const RowProducts& job) {
  if (job.width == 1 && job.b_stride == 1) return sum_rows_with_vector(job);
  dispatch_number("mm", job.a.values.scalar_type(), [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (kIsReal<T>) {
      col_of(job.a, job.piece.matrix).visit([&](auto* col) { reduce_reals<T>(job, Sum{}, col); });
    } else {
      vectorized<kAvx2Bytes>([&](auto) { sum_in_memory<T>(job); });
    }
  });
}

void find_row_extremes(const RowProducts& job, Reduce reduce, int64_t* winners) {
  dispatch_number("amax and amin", job.a.values.scalar_type(), [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (kIsReal<T>) {
      const Accumulator<T> sign = reduce == Reduce::Amax ? 1 : -1;
      if (winners == nullptr)
        return reduce_reals<T>(job, Extreme<Accumulator<T>>{sign}, col_of(job.a, job.piece.matrix));
      vectorized([&](auto) { find_winners<T>(job, sign, winners); });
    } else {
      refuse_dtype("amax and amin", job.a.values.scalar_type());
    }
  });
}

}  // namespace aten_csr::cpu
