#include "aten_csr/cpu/row_products.h"

#include <limits>

#include "aten_csr/cpu/dtypes.h"
#include "aten_csr/cpu/simd.h"

namespace aten_csr::cpu {
namespace {

constexpr int kMaxVectors = 8;
constexpr int64_t kCacheLine = 64;

// Sums the columns [first, first + count) in `Vectors` registers. If `count` does not fill them, the last
// overlaps the one before it, so there is no remainder loop.
template <int Bytes, int Lanes, int Vectors, typename T, typename Index>
void sum_in_registers(const RowProducts& job, const Index* col, int64_t first, int64_t count) {
  using Acc = Accumulator<T>;
  using V = Vector<Acc, Lanes>;
  constexpr int kChains = Vectors == 1 ? 2 : 1;  // Independent sums hide the latency of an addition.
  constexpr int64_t kSpan = Vectors * Lanes * sizeof(T), kAhead = Vectors <= 2 ? 16 : 8;
  const Piece piece = job.piece;
  const Index* crow = job.crow.as<Index>();
  const T *values = static_cast<const T*>(job.values), *b = static_cast<const T*>(job.b) + first;
  const int64_t b_stride = job.b_stride, results_stride = job.results_stride, last = count - Lanes;
  const int64_t prefetch_end = job.prefetch && Lanes > 1 ? job.nnz - kAhead : 0;
  Acc* results = static_cast<Acc*>(job.results) + first;
  const auto offset = [=](int vector) { return vector == Vectors - 1 && vector > 0 ? last : vector * Lanes; };

  const auto add_entry = [&](V* sums, int64_t entry) {
    if (Lanes > 1 && entry < prefetch_end) {
      const uint64_t ahead = static_cast<uint64_t>(col[entry + kAhead]) * b_stride * sizeof(T);
#pragma GCC unroll 8
      for (int64_t byte = 0; byte < kSpan; byte += kCacheLine) prefetch(b, ahead + byte);
    }
    const T* b_row = b + col[entry] * b_stride;
    Acc value;
    load<Bytes>(value, values + entry);
#pragma GCC unroll 8
    for (int vector = 0; vector < Vectors; ++vector) {
      V factor;
      load<Bytes>(factor, b_row + offset(vector));
      sums[vector] += value * factor;
    }
  };

  for (int64_t row = piece.row_begin; row < piece.row_end; ++row, results += results_stride) {
    V sums[kChains * Vectors] = {};
    int64_t entry = piece.clip_begin(crow[row]);
    const int64_t stop = piece.clip_end(crow[row + 1]);
    for (; entry + kChains <= stop; entry += kChains) {
      add_entry(sums, entry);
      if constexpr (kChains == 2) add_entry(sums + 1, entry + 1);
    }
    if constexpr (kChains == 2) {
      if (entry < stop) add_entry(sums, entry);
      sums[0] += sums[1];
    }
#pragma GCC unroll 8
    for (int vector = 0; vector < Vectors; ++vector) {
      const V sum = sums[vector];
      std::memcpy(results + offset(vector), &sum, sizeof(V));
    }
  }
}

// Picks the widest vector that `count` columns fill, and the fewest of them that cover those.
template <int Bytes, int Lanes, int Vectors, typename T, typename Index>
void sum_columns(const RowProducts& job, const Index* col, int64_t first, int64_t count) {
  if constexpr (Lanes > 1 && Vectors == 1) {
    if (count < Lanes) return sum_columns<Bytes, Lanes / 2, 1, T>(job, col, first, count);
  }
  constexpr int kMost = Lanes * sizeof(Accumulator<T>) == Bytes ? kMaxVectors : std::min(Lanes, 2);
  if constexpr (Vectors < kMost) {
    if (count > Lanes * Vectors) return sum_columns<Bytes, Lanes, Vectors + 1, T>(job, col, first, count);
  }
  sum_in_registers<Bytes, Lanes, Vectors, T>(job, col, first, count);
}

template <int Bytes, typename T, typename Index>
void sum_reals(const RowProducts& job, const Index* col) {
  constexpr int kLanes = Bytes / sizeof(Accumulator<T>);
  for (int64_t first = 0, count = 0; first < job.width; first += count) {
    const int64_t left = job.width - first;
    count = std::min<int64_t>(left, kMaxVectors * kLanes);
    if (left > count && left < count + kLanes) count /= 2;  // Leave the next round a full vector.
    sum_columns<Bytes, kLanes, 1, T>(job, col, first, count);
  }
}

// Calls `start(results)` for each row, and then `fold(results, entry, value, row of b)` for each of its
// entries.
template <typename T, typename Start, typename Fold>
void fold_rows(const RowProducts job, const Start start, const Fold fold) {
  constexpr int64_t kAhead = 8, kMostBytes = 512;
  const T *values = static_cast<const T*>(job.values), *b = static_cast<const T*>(job.b);
  const int64_t span = job.prefetch ? std::min<int64_t>(job.width * sizeof(T), kMostBytes) : 0;
  for (int64_t row = job.piece.row_begin; row < job.piece.row_end; ++row) {
    const int64_t offset = (row - job.piece.row_begin) * job.results_stride;
    const int64_t begin = job.piece.clip_begin(job.crow[row]), end = job.piece.clip_end(job.crow[row + 1]);
    start(offset, begin == end);
    for (int64_t entry = begin; entry < end; ++entry) {
      const uint64_t ahead = job.col[std::min(entry + kAhead, job.nnz - 1)];
      for (int64_t byte = 0; byte < span; byte += kCacheLine)
        prefetch(b, ahead * job.b_stride * sizeof(T) + byte);
      fold(offset, entry, Accumulator<T>(values[entry]), b + job.col[entry] * job.b_stride);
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

// Amin is Amax of the negated products, negated again.
template <typename T>
void find_extremes(const RowProducts& job, Accumulator<T> sign, int64_t no_winner, int64_t* winners) {
  using Acc = Accumulator<T>;
  Acc* results = static_cast<Acc*>(job.results);
  const int64_t width = job.width;
  fold_rows<T>(
      job,
      [=](int64_t offset, bool empty) {
        std::fill_n(results + offset, width, empty ? 0 : -sign * std::numeric_limits<Acc>::infinity());
        if (winners != nullptr) std::fill_n(winners + offset, width, no_winner);
      },
      [=](int64_t offset, int64_t entry, Acc value, const T* __restrict b_row) {
        Acc* __restrict best = results + offset;
        const auto wins = [=](Acc product, Acc old) {
          return (sign * product > sign * old) | (product != product);
        };
        if (winners != nullptr) {
          int64_t* __restrict won = winners + offset;
          for (int64_t i = 0; i < width; ++i) won[i] = wins(value * Acc(b_row[i]), best[i]) ? entry : won[i];
        }
        for (int64_t i = 0; i < width; ++i) {
          const Acc product = value * Acc(b_row[i]);
          best[i] = wins(product, best[i]) ? product : best[i];
        }
      });
}

}  // namespace

void sum_rows(const RowProducts& job) {
  dispatch_number("mm", job.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (kIsReal<T>) {
      job.col.visit([&](auto* col) {
        vectorized([&](auto bytes) { sum_reals<decltype(bytes)::value, T>(job, col); });
      });
    } else {
      vectorized<kAvx2Bytes>([&](auto) { sum_in_memory<T>(job); });
    }
  });
}

void find_row_extremes(const RowProducts& job, Reduce reduce, int64_t no_winner, int64_t* winners) {
  dispatch_number("amax and amin", job.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (kIsReal<T>) {
      vectorized([&](auto) { find_extremes<T>(job, reduce == Reduce::Amax ? 1 : -1, no_winner, winners); });
    } else {
      refuse_dtype("amax and amin", job.dtype);
    }
  });
}

}  // namespace aten_csr::cpu
