// Vector instructions chosen at run time, so that one binary suits every processor.
#pragma once

#include <ATen/Version.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <c10/util/complex.h>

#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#define ATEN_CSR_AVX2 __attribute__((target("avx2,fma,f16c,bmi,popcnt")))
#define ATEN_CSR_AVX512 __attribute__((target("avx512f,avx512vl,avx512bw,avx512dq,avx2,fma,f16c,bmi,popcnt")))
#endif

namespace aten_csr::cpu {

constexpr int kPortableBytes = 16, kAvx2Bytes = 32, kAvx512Bytes = 64;

template <int Value>
using Constant = std::integral_constant<int, Value>;

// Follows PyTorch's choice, which the environment variable ATEN_CPU_CAPABILITY can lower.
inline int register_bytes() {
  static const int bytes = [] {
    const std::string name = at::get_cpu_capability();
    return name == "AVX512" ? kAvx512Bytes : name == "AVX2" ? kAvx2Bytes : kPortableBytes;
  }();
  return bytes;
}

// `flatten` inlines all that the kernel calls, and so compiles it for the wrapper's instruction set.
template <typename Kernel>
__attribute__((flatten, noinline)) auto run_portable(const Kernel& kernel) {
  return kernel(Constant<kPortableBytes>{});
}

#if defined(__x86_64__)
template <typename Kernel>
ATEN_CSR_AVX2 __attribute__((flatten, noinline)) auto run_avx2(const Kernel& kernel) {
  return kernel(Constant<kAvx2Bytes>{});
}

template <typename Kernel>
ATEN_CSR_AVX512 __attribute__((flatten, noinline)) auto run_avx512(const Kernel& kernel) {
  return kernel(Constant<kAvx512Bytes>{});
}
#endif

// Calls `kernel(Constant<register bytes>)`. A loop that waits for memory saves build time with a lower limit.
template <int MaxBytes = kAvx512Bytes, typename Kernel>
auto vectorized(const Kernel& kernel) {
#if defined(__x86_64__)
  if constexpr (MaxBytes >= kAvx512Bytes) {
    if (register_bytes() >= kAvx512Bytes) return run_avx512(kernel);
  }
  if constexpr (MaxBytes >= kAvx2Bytes) {
    if (register_bytes() >= kAvx2Bytes) return run_avx2(kernel);
  }
#endif
  return run_portable(kernel);
}

template <typename T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * Lanes)));
};
template <typename T>
struct VectorOf<T, 1> {
  using type = T;
};
// Pass these by reference: how they travel by value depends on the instruction set.
template <typename T, int Lanes>
using Vector = typename VectorOf<T, Lanes>::type;

#if defined(__x86_64__)
ATEN_CSR_AVX2 inline void widen(Vector<float, 1>& to, const c10::Half* from) {
  to = _cvtsh_ss(from->x);
}
ATEN_CSR_AVX2 inline void widen(Vector<float, 4>& to, const c10::Half* from) {
  to = _mm_cvtph_ps(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
}
ATEN_CSR_AVX2 inline void widen(Vector<float, 8>& to, const c10::Half* from) {
  to = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}
ATEN_CSR_AVX512 inline void widen(Vector<float, 16>& to, const c10::Half* from) {
  to = _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}
ATEN_CSR_AVX2 inline void widen(Vector<float, 1>& to, const c10::BFloat16* from) {
  to = *from;
}
ATEN_CSR_AVX2 inline void widen(Vector<float, 4>& to, const c10::BFloat16* from) {
  const __m128i bits = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
  to = _mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), bits));
}
ATEN_CSR_AVX2 inline void widen(Vector<float, 8>& to, const c10::BFloat16* from) {
  const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  to = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}
ATEN_CSR_AVX512 inline void widen(Vector<float, 16>& to, const c10::BFloat16* from) {
  const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  to = _mm512_castsi512_ps(_mm512_maskz_slli_epi32(0xffff, _mm512_maskz_cvtepu16_epi32(0xffff, bits), 16));
}

// Both round to nearest even.
ATEN_CSR_AVX2 inline void narrow(c10::Half* to, const Vector<float, 8>& from) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(from, _MM_FROUND_TO_NEAREST_INT));
}
ATEN_CSR_AVX2 inline void narrow(c10::BFloat16* to, const Vector<float, 8>& from) {
  using Bits = Vector<uint32_t, 8>;
  const Bits bits = reinterpret_cast<Bits>(from), quiet_nan = Bits{} + 0x7fc0;
  const Bits rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const auto words = reinterpret_cast<__m256i>(from == from ? rounded : quiet_nan);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}
#endif

// Compilers do not vectorise the conversions of half types, so loops over those use `load` and `narrow`.
template <int RegisterBytes, typename T>
constexpr bool kNarrows =
    RegisterBytes >= kAvx2Bytes && (std::is_same_v<T, c10::Half> || std::is_same_v<T, c10::BFloat16>);

// Reads as many elements as `to` has lanes, from any alignment; half types become floats.
template <int RegisterBytes, typename V, typename T>
void load(V& to, const T* from) {
  if constexpr (std::is_arithmetic_v<T>) {
    std::memcpy(&to, from, sizeof(V));
  } else if constexpr (RegisterBytes >= kAvx2Bytes && sizeof(V) != 2 * sizeof(float)) {
    widen(to, from);
  } else {
    float lanes[sizeof(V) / sizeof(float)];
    for (float& lane : lanes) lane = *from++;
    std::memcpy(&to, lanes, sizeof(V));
  }
}

template <typename Half, typename V>
void add_halves(Half& sum, const V& vector) {
  Half low, high;
  std::memcpy(&low, &vector, sizeof(Half));
  std::memcpy(&high, reinterpret_cast<const char*>(&vector) + sizeof(Half), sizeof(Half));
  sum = low + high;
}

template <typename T, int Lanes>
T sum_lanes(const Vector<T, Lanes>& vector) {
  if constexpr (Lanes == 1) {
    return vector;
  } else {
    Vector<T, Lanes / 2> half;
    add_halves(half, vector);
    return sum_lanes<T, Lanes / 2>(half);
  }
}

// Zeroes the lanes outside [begin, end), NaNs included. Both bounds lie in [0, Lanes].
template <typename T, int Lanes>
void keep_lanes(Vector<T, Lanes>& vector, int64_t begin, int64_t end) {
  using Bits = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
  static constexpr Bits kOnesThenZeros[32] = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1};
  Vector<Bits, Lanes> bits, below_begin, below_end;
  std::memcpy(&bits, &vector, sizeof(bits));
  std::memcpy(&below_begin, kOnesThenZeros + 16 - begin, sizeof(bits));
  std::memcpy(&below_end, kOnesThenZeros + 16 - end, sizeof(bits));
  bits &= below_end & ~below_begin;
  std::memcpy(&vector, &bits, sizeof(bits));
}

// A sum of complex products, `Lanes / 2` at a time. The four real products stay apart until the end.
template <typename Real, int Lanes>
class ComplexSum {
 public:
  void add(const c10::complex<Real>* x, const c10::complex<Real>* y) {
    Vector<Real, Lanes> left, right, swapped = {};
    std::memcpy(&left, x, sizeof(left));
    std::memcpy(&right, y, sizeof(right));
#pragma GCC unroll 8
    for (int lane = 0; lane < Lanes; ++lane) swapped[lane] = right[lane ^ 1];
    straight_ += left * right;
    crossed_ += left * swapped;
  }

  c10::complex<Real> total() const {
    Real real = 0;
#pragma GCC unroll 4
    for (int lane = 0; lane < Lanes; lane += 2) real += straight_[lane] - straight_[lane + 1];
    return {real, sum_lanes<Real, Lanes>(crossed_)};
  }

 private:
  Vector<Real, Lanes> straight_ = {}, crossed_ = {};
};

// `best` becomes `other` where that is larger or NaN. GCC fixes the form of a vector comparison before it
// inlines, so each instruction set needs a function of its own.
template <typename V>
void keep_larger(Constant<kPortableBytes>, V& best, const V& other) {
  best = best < other ? other : best;
  best = other != other ? other : best;
}

#if defined(__x86_64__)
template <typename V>
ATEN_CSR_AVX2 void keep_larger(Constant<kAvx2Bytes>, V& best, const V& other) {
  best = best < other ? other : best;
  best = other != other ? other : best;
}

template <typename V>
ATEN_CSR_AVX512 void keep_larger(Constant<kAvx512Bytes>, V& best, const V& other) {
  if constexpr (std::is_same_v<V, Vector<float, 16>>) {
    best = _mm512_maskz_max_ps(0xffff, other, best);  // Shorter latency than comparing and blending.
  } else if constexpr (std::is_same_v<V, Vector<double, 8>>) {
    best = _mm512_maskz_max_pd(0xff, other, best);
  } else {
    best = best < other ? other : best;
  }
  best = other != other ? other : best;
}
#endif

constexpr int64_t kCacheLine = 64;
constexpr int64_t kStreamAheadBytes = 4096;  // The hardware stops prefetching at the end of a page.
constexpr int64_t kCachedBytes = 1 << 20;    // Rows are gathered from a larger operand with prefetching.

// Safe for any offset, even one made from an index that has not been checked yet.
inline void prefetch(const void* base, uint64_t byte_offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + byte_offset));
  asm volatile("");  // Or GCC drops the calls of a function that only prefetches.
}

// For a loop that reads an array in bursts: asks for the bytes a little way beyond the burst at `begin`.
inline void prefetch_stream(const void* begin, int64_t bytes) {
  for (int64_t byte = 0; byte < bytes; byte += kCacheLine) prefetch(begin, byte + kStreamAheadBytes);
}

}  // namespace aten_csr::cpu
