#include "aten_csr/backend.h"
#include "aten_csr/cpu/dtypes.h"
#include "aten_csr/cpu/memory.h"
#include "aten_csr/cpu/pack.h"
#include "aten_csr/cpu/runs.h"
#include "aten_csr/cpu/simd.h"

namespace aten_csr::cpu {
namespace {

constexpr int64_t kAhead = 8, kMostPrefetchedBytes = 512;

// For each entry of a run, two rows of `depth` elements, given by their offsets.
template <typename T>
struct RowPairs {
  const T *x, *y;
  const int64_t *x_rows, *y_rows;
  int64_t count, depth;
  int64_t prefetched_bytes;  // Of each row of `y`.
};

// Uses the widest vector that `depth` fills. The last one overlaps the one before, and is masked.
template <int Bytes, int Lanes, typename T>
void contiguous_dots(const RowPairs<T> pairs, Accumulator<T>* dots) {
  if constexpr (Lanes > 1) {
    if (pairs.depth < Lanes) return contiguous_dots<Bytes, Lanes / 2>(pairs, dots);
  }
  using Acc = Accumulator<T>;
  using V = Vector<Acc, Lanes>;
  using Bits = std::conditional_t<sizeof(Acc) == 8, uint64_t, uint32_t>;
  const int64_t last = pairs.depth - Lanes, overlap = ceil_div(last, Lanes) * Lanes - last;
  Bits lanes[Lanes];
  for (int lane = 0; lane < Lanes; ++lane) lanes[lane] = lane < overlap ? 0 : ~Bits{0};
  Vector<Bits, Lanes> mask, bits;
  std::memcpy(&mask, lanes, sizeof(mask));

  for (int64_t i = 0; i < pairs.count; ++i) {
    if (pairs.prefetched_bytes > 0 && i + kAhead < pairs.count) {
      const T* ahead = pairs.y + pairs.y_rows[i + kAhead];
      for (int64_t byte = 0; byte < pairs.prefetched_bytes; byte += kCacheLine) prefetch(ahead, byte);
    }
    const T *x = pairs.x + pairs.x_rows[i], *y = pairs.y + pairs.y_rows[i];
    const auto add_products = [=](V& sums, int64_t at) {
      V left, right;
      load<Bytes>(left, x + at);
      load<Bytes>(right, y + at);
      sums += left * right;
    };
    V even = {}, odd = {};
    add_products(even, last);
    std::memcpy(&bits, &even, sizeof(V));
    bits &= mask;
    std::memcpy(&even, &bits, sizeof(V));
    if (Lanes > 1 && last > 0) {
      int64_t at = 0;
      for (; at + Lanes < last; at += 2 * Lanes) {
        add_products(odd, at);
        add_products(even, at + Lanes);
      }
      if (at < last) add_products(odd, at);
      even += odd;
    }
    dots[i] = sum_lanes<Acc, Lanes>(even);
  }
}

template <typename T>
void strided_dots(const RowPairs<T> pairs, int64_t x_step, int64_t y_step, Accumulator<T>* dots) {
  using Acc = Accumulator<T>;
  for (int64_t i = 0; i < pairs.count; ++i) {
    const T *x = pairs.x + pairs.x_rows[i], *y = pairs.y + pairs.y_rows[i];
    Acc sum = 0;
    for (int64_t at = 0; at < pairs.depth; ++at) sum += Acc(x[at * x_step]) * Acc(y[at * y_step]);
    dots[i] = sum;
  }
}

// The rows of `y_turned` are the columns of `y`.
template <typename T>
void compute_dots(const Run& run, const Dense& x, const Dense& y_turned, Accumulator<T>* dots) {
  int64_t x_rows[kRunEntries], y_rows[kRunEntries];
  run.locate(Strides{x.batch_stride, x.row_stride, 0}, x_rows);
  run.locate(Strides{y_turned.batch_stride, 0, y_turned.row_stride}, y_rows);
  const int64_t bytes = x.cols * sizeof(T);
  const int64_t prefetched = y_turned.rows * bytes > kCachedBytes ? std::min(bytes, kMostPrefetchedBytes) : 0;
  const RowPairs<T> pairs{
      elements_of<T>(x.data), elements_of<T>(y_turned.data), x_rows, y_rows, run.count, x.cols, prefetched};
  if constexpr (kIsReal<T>) {
    if (x.has_contiguous_rows() && y_turned.has_contiguous_rows()) {
      return vectorized([&](auto width) {
        constexpr int kBytes = decltype(width)::value;
        contiguous_dots<kBytes, kBytes / sizeof(Accumulator<T>)>(pairs, dots);
      });
    }
  }
  vectorized<kAvx2Bytes>([&](auto) { strided_dots(pairs, x.col_stride, y_turned.col_stride, dots); });
}

template <typename T>
void sample(const Sparse& a, const Dense& x, const Dense& y_turned, Accumulator<T> alpha, Accumulator<T> beta,
            T* out) {
  using Acc = Accumulator<T>;
  for_each_piece(a, /*entry_cost=*/4 + x.cols * sizeof(T) / 64, [&](const Piece& piece) {
    for_each_run(a, piece, [&](const Run& run) {
      Acc dots[kRunEntries] = {};
      if (x.cols > 0) compute_dots<T>(run, x, y_turned, dots);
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

}  // namespace aten_csr::cpu
