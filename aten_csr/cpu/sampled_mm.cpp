#include "aten_csr/backend.h"
#include "aten_csr/cpu/dtypes.h"
#include "aten_csr/cpu/memory.h"
#include "aten_csr/cpu/simd.h"
#include "aten_csr/cpu/tiles.h"

namespace aten_csr::cpu {
namespace {

constexpr int64_t kAhead = 8, kCacheLine = 64, kMostPrefetchedBytes = 512, kCachedBytes = 1 << 20;

template <int Bytes, typename V, typename T>
void add_products(V& sums, const T* x, const T* y) {
  V left, right;
  load<Bytes>(left, x);
  load<Bytes>(right, y);
  sums += left * right;
}

// Halves the vector until one lane is left, and takes in the last `count` < Lanes products on the way.
template <int Bytes, int Lanes, typename T>
Accumulator<T> fold_lanes(const Vector<Accumulator<T>, Lanes>& sums, const T* x, const T* y, int64_t count) {
  if constexpr (Lanes == 1) {
    return sums;
  } else {
    constexpr int kHalf = Lanes / 2;
    Vector<Accumulator<T>, kHalf> low, high;
    std::memcpy(&low, &sums, sizeof(low));
    std::memcpy(&high, reinterpret_cast<const char*>(&sums) + sizeof(low), sizeof(high));
    low += high;
    const int64_t taken = count & kHalf;
    if (taken != 0) add_products<Bytes>(low, x, y);
    return fold_lanes<Bytes, kHalf>(low, x + taken, y + taken, count - taken);
  }
}

template <int Bytes, typename T>
Accumulator<T> contiguous_dot(const T* x, const T* y, int64_t count) {
  constexpr int kLanes = Bytes / sizeof(Accumulator<T>);
  Vector<Accumulator<T>, kLanes> even = {}, odd = {};
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    add_products<Bytes>(even, x + i, y + i);
    add_products<Bytes>(odd, x + i + kLanes, y + i + kLanes);
  }
  if (i + kLanes <= count) {
    add_products<Bytes>(even, x + i, y + i);
    i += kLanes;
  }
  even += odd;
  return fold_lanes<Bytes, kLanes>(even, x + i, y + i, count - i);
}

template <typename T>
Accumulator<T> strided_dot(const T* x, int64_t x_step, const T* y, int64_t y_step, int64_t count) {
  Accumulator<T> sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += Accumulator<T>(x[i * x_step]) * Accumulator<T>(y[i * y_step]);
  return sum;
}

// The rows of `y_turned` are the columns of `y`.
template <int Bytes, typename T>
void sample_piece(const Sparse& a, const Piece piece, const Dense& x, const Dense& y_turned,
                  Accumulator<T> alpha, Accumulator<T> beta, T* out) {
  using Acc = Accumulator<T>;
  const IndexArray crow = crow_of(a, piece.matrix), col = col_of(a, piece.matrix);
  const Strides x_strides(x), y_strides(y_turned);
  const int64_t depth = x.cols, bytes = depth * sizeof(T);
  const bool contiguous = x.has_contiguous_rows() && y_turned.has_contiguous_rows();
  const int64_t span =
      contiguous && a.cols * bytes > kCachedBytes ? std::min(bytes, kMostPrefetchedBytes) : 0;
  const T* values = beta == Acc(0) ? nullptr : values_of<T>(a, piece.matrix);
  const T* y = elements_of<T>(y_turned.data) + piece.matrix * y_strides.batch;
  const T* x_row = elements_of<T>(x.data) + x_strides.at(piece.matrix, piece.row_begin, 0);
  out += piece.matrix * a.nnz;
  for (int64_t row = piece.row_begin; row < piece.row_end; ++row, x_row += x_strides.row) {
    const int64_t stop = piece.clip_end(crow[row + 1]);
    for (int64_t entry = piece.clip_begin(crow[row]); entry < stop; ++entry) {
      if (span > 0 && entry + kAhead < piece.entry_end) {
        const int64_t ahead = col[entry + kAhead] * y_strides.row * sizeof(T);
        for (int64_t byte = 0; byte < span; byte += kCacheLine) prefetch(y, ahead + byte);
      }
      const T* y_row = y + col[entry] * y_strides.row;
      Acc sum = [&] {
        if constexpr (kIsReal<T>) {
          if (contiguous) return contiguous_dot<Bytes>(x_row, y_row, depth);
        }
        return strided_dot(x_row, x_strides.col, y_row, y_strides.col, depth);
      }();
      sum = scaled(alpha, sum);
      out[entry] = T(values != nullptr ? sum + scaled(beta, Acc(values[entry])) : sum);
    }
  }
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
    const Accumulator<T> product_factor = to_accumulator<T>(alpha), values_factor = to_accumulator<T>(beta);
    T* data = mutable_elements_of<T>(out);
    for_each_piece(a, /*entry_cost=*/6 + x.cols * sizeof(T) / 64, [&](const Piece& piece) {
      vectorized<kIsReal<T> ? kAvx512Bytes : kAvx2Bytes>([&](auto bytes) {
        sample_piece<decltype(bytes)::value>(a, piece, left, right, product_factor, values_factor, data);
      });
    });
  });
}

}  // namespace aten_csr::cpu
