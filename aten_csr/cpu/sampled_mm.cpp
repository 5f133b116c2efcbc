#include "aten_csr/backend/sampled_mm.h"
#include "aten_csr/backend/scheduled.h"
#include "aten_csr/cpu/dtypes.h"
#include "aten_csr/cpu/memory.h"
#include "aten_csr/cpu/pack.h"
#include "aten_csr/cpu/runs.h"
#include "aten_csr/cpu/simd.h"

namespace aten_csr::cpu {
namespace {

constexpr int64_t kGroup = 4, kAhead = 8, kMostPrefetchedBytes = 512;

// For each entry of a run, two rows of `depth` elements, given by their offsets. The offsets are padded
// for whole groups and for prefetching.
template <typename T>
struct RowPairs {
  const T *x, *y;
  const int64_t *x_rows, *y_rows;
  int64_t count, depth;
  int64_t prefetched_bytes;  // Of each row of `y`.
};

// Writes the sum of each of four vectors. The last steps are shared, as they cost more than a short dot
// product.
template <typename Acc, int Lanes>
void sum_each(const Vector<Acc, Lanes> (&vectors)[kGroup], Acc* sums) {
  if constexpr (Lanes * sizeof(Acc) > kPortableBytes) {
    Vector<Acc, Lanes / 2> halves[kGroup];
#pragma GCC unroll 4
    for (int i = 0; i < kGroup; ++i) add_halves(halves[i], vectors[i]);
    sum_each<Acc, Lanes / 2>(halves, sums);
  } else if constexpr (Lanes == 4) {
    using V = Vector<Acc, 4>;
    const V a = vectors[0], b = vectors[1], c = vectors[2], d = vectors[3];
    const V ab = V{a[0], b[0], a[1], b[1]} + V{a[2], b[2], a[3], b[3]};
    const V cd = V{c[0], d[0], c[1], d[1]} + V{c[2], d[2], c[3], d[3]};
    const V all = V{ab[0], ab[1], cd[0], cd[1]} + V{ab[2], ab[3], cd[2], cd[3]};
    std::memcpy(sums, &all, sizeof(all));
  } else {
#pragma GCC unroll 4
    for (int i = 0; i < kGroup; ++i) sums[i] = sum_lanes<Acc, Lanes>(vectors[i]);
  }
}

// Uses the widest vector that `depth` fills. The last one overlaps the one before, and is masked.
template <int Bytes, int Lanes, typename T>
void contiguous_dots(const RowPairs<T> pairs, Accumulator<T>* dots) {
  if constexpr (Lanes > 1) {
    if (pairs.depth < Lanes) return contiguous_dots<Bytes, Lanes / 2>(pairs, dots);
  }
  using Acc = Accumulator<T>;
  using V = Vector<Acc, Lanes>;
  const int64_t last = pairs.depth - Lanes, overlap = ceil_div(last, Lanes) * Lanes - last;
  for (int64_t first = 0; first < pairs.count; first += kGroup) {
    const T *x[kGroup], *y[kGroup];
    V sums[kGroup] = {};
    const auto add_products = [&](int64_t at) {
#pragma GCC unroll 4
      for (int i = 0; i < kGroup; ++i) {
        V left, right;
        load<Bytes>(left, x[i] + at);
        load<Bytes>(right, y[i] + at);
        sums[i] += left * right;
      }
    };
#pragma GCC unroll 4
    for (int i = 0; i < kGroup; ++i) {
      x[i] = pairs.x + pairs.x_rows[first + i];
      y[i] = pairs.y + pairs.y_rows[first + i];
    }
    for (int64_t byte = 0; byte < pairs.prefetched_bytes; byte += kCacheLine) {
      for (int i = 0; i < kGroup; ++i) prefetch(pairs.y + pairs.y_rows[first + kAhead + i], byte);
    }
    add_products(last);
    if (Lanes > 1 && overlap > 0) {
#pragma GCC unroll 4
      for (V& sum : sums) keep_lanes<Acc, Lanes>(sum, overlap, Lanes);
    }
    for (int64_t at = 0; Lanes > 1 && at < last; at += Lanes) add_products(at);
    sum_each<Acc, Lanes>(sums, dots + first);
  }
}

template <int Bytes, typename T>
void plain_dots(const RowPairs<T> pairs, int64_t x_step, int64_t y_step, Accumulator<T>* dots) {
  using Acc = Accumulator<T>;
  for (int64_t i = 0; i < pairs.count; ++i) {
    const T *x = pairs.x + pairs.x_rows[i], *y = pairs.y + pairs.y_rows[i];
    Acc sum = 0;
    int64_t at = 0;
    if constexpr (kIsComplex<T>) {
      constexpr int kStep = Bytes / sizeof(T);
      if (x_step == 1 && y_step == 1) {
        ComplexSum<typename T::value_type, 2 * kStep> even, odd;
        for (; at + 2 * kStep <= pairs.depth; at += 2 * kStep) {
          even.add(x + at, y + at);
          odd.add(x + at + kStep, y + at + kStep);
        }
        sum = even.total() + odd.total();
      }
    }
    for (; at < pairs.depth; ++at) sum += Acc(x[at * x_step]) * Acc(y[at * y_step]);
    dots[i] = sum;
  }
}

// The rows of `y_t` are the columns of `y`.
template <typename T>
void compute_dots(const Run& run, const Dense& x, const Dense& y_t, Accumulator<T>* dots) {
  int64_t x_rows[kRunEntries + kGroup], y_rows[kRunEntries + kGroup + kAhead];
  run.locate(Strides{x.batch_stride, x.row_stride, 0}, x_rows);
  run.locate(Strides{y_t.batch_stride, 0, y_t.row_stride}, y_rows);
  std::fill_n(x_rows + run.count, kGroup, x_rows[0]);
  std::fill_n(y_rows + run.count, kGroup + kAhead, y_rows[0]);
  const int64_t bytes = x.cols * sizeof(T);
  const int64_t prefetched = y_t.rows * bytes > kCachedBytes ? std::min(bytes, kMostPrefetchedBytes) : 0;
  const RowPairs<T> pairs{
      elements_of<T>(x.data), elements_of<T>(y_t.data), x_rows, y_rows, run.count, x.cols, prefetched};
  if constexpr (kIsReal<T>) {
    if (x.has_contiguous_rows() && y_t.has_contiguous_rows()) {
      return vectorized([&](auto width) {
        constexpr int kBytes = decltype(width)::value;
        contiguous_dots<kBytes, kBytes / sizeof(Accumulator<T>)>(pairs, dots);
      });
    }
  }
  vectorized<kAvx2Bytes>(
      [&](auto width) { plain_dots<decltype(width)::value>(pairs, x.col_stride, y_t.col_stride, dots); });
}

template <typename T>
void sample(const Sparse& a, const Dense& x, const Dense& y_t, Accumulator<T> alpha, Accumulator<T> beta,
            T* out) {
  using Acc = Accumulator<T>;
  for_each_piece(a, /*entry_cost=*/4 + x.cols * sizeof(T) / 64, [&](const Piece& piece) {
    for_each_run(a, piece, [&](const Run& run) {
      Acc dots[kRunEntries] = {};
      if (x.cols > 0) compute_dots<T>(run, x, y_t, dots);
      T* to = out + run.matrix * a.nnz + run.first;
      const T* values = beta == Acc(0) ? nullptr : values_of<T>(a, run.matrix) + run.first;
      for (int64_t i = 0, count = run.count; i < count; ++i) {
        const Acc product = scaled(alpha, dots[i]);
        to[i] = T(values != nullptr ? product + scaled(beta, Acc(values[i])) : product);
      }
    });
  });
}

// Copying an operand pays only if a fair share of its rows is used.
Dense packed_if_used(const Dense& x, int64_t nnz) {
  return 8 * nnz >= x.rows ? with_contiguous_rows(x) : x;
}

}  // namespace

void sampled_mm(const Sparse& a, const Dense& x, const Dense& y, const c10::Scalar& alpha,
                const c10::Scalar& beta, const at::Tensor& out) {
  check_indices(a);
  if (out.numel() == 0) return;
  const Dense left = packed_if_used(x, a.nnz), right = packed_if_used(y.transposed(), a.nnz);
  prefer_huge_pages(Dense::contiguous(out, a.batch, 1, a.nnz));
  dispatch_number("sampled_mm", out.scalar_type(), [&](auto tag) {
    using T = typename decltype(tag)::type;
    sample(a, left, right, to_accumulator<T>(alpha), to_accumulator<T>(beta), mutable_elements_of<T>(out));
  });
}

// The loops above work on runs of consecutive entries, so they keep the rows' own order.
void scheduled_sampled_mm(const Sparse& a, const at::Tensor&, const Dense& x, const Dense& y,
                          const at::Tensor& out) {
  sampled_mm(a, x, y, 1, 0, out);
}

}  // namespace aten_csr::cpu
