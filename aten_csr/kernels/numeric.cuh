// Element types, the wider types that they accumulate in, and dispatch from a `Dtype`.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <stdexcept>
#include <type_traits>

#include "aten_csr/kernels/types.h"

namespace aten_csr::kernels {

struct Bool {
  uint8_t byte;
};

template <typename Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
};

template <typename Real>
__device__ __forceinline__ Complex<Real> operator+(Complex<Real> a, Complex<Real> b) {
  return {a.re + b.re, a.im + b.im};
}

template <typename Real>
__device__ __forceinline__ Complex<Real> operator*(Complex<Real> a, Complex<Real> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

template <typename Real>
__device__ __forceinline__ Complex<Real> operator/(Complex<Real> a, int64_t count) {
  return {a.re / count, a.im / count};
}

// `kOverflow` is the magnitude code after the largest finite one: infinity in E5M2, NaN in the others.
template <int kMantissaBits, int kBias, int kOverflow>
struct Float8 {
  uint8_t bits;

  static constexpr bool kHasInfinity = kOverflow < 0x7f, kHasNegativeZero = kOverflow < 0x80;

  __device__ static float magnitude(int code) {
    const int exponent = code >> kMantissaBits, mantissa = code & ((1 << kMantissaBits) - 1);
    const int significand = exponent == 0 ? 2 * mantissa : mantissa + (1 << kMantissaBits);
    return ldexpf(static_cast<float>(significand), exponent - kBias - kMantissaBits);
  }

  __device__ float to_float() const {
    const int code = kHasNegativeZero || bits != 0x80 ? bits & 0x7f : kOverflow;
    const float special = kHasInfinity && code == kOverflow ? INFINITY : NAN;
    const float value = code < kOverflow ? magnitude(code) : special;
    return bits & 0x80 ? -value : value;
  }

  // Rounds to nearest, ties to even. Only sums of duplicates come here, so a search is fast enough.
  __device__ static Float8 from_float(float value) {
    if (isnan(value)) return {static_cast<uint8_t>(kHasNegativeZero ? 0x7f : 0x80)};
    int code = 0;
    for (int step = 0x80; step > 0; step /= 2) {
      const int next = code + step;
      if (next > kOverflow) continue;
      const float midpoint = (magnitude(next - 1) + magnitude(next)) / 2;
      if (fabsf(value) > midpoint || (fabsf(value) == midpoint && next % 2 == 0)) code = next;
    }
    const bool negative = signbit(value) && (kHasNegativeZero || code != 0);
    return {static_cast<uint8_t>(code | (negative ? 0x80 : 0))};
  }
};

template <typename T>
struct Arithmetic {
  using Acc = std::conditional_t<std::is_integral_v<T> && sizeof(T) < 4, uint32_t, T>;
  __device__ static Acc widen(T x) { return x; }
  __device__ static T narrow(Acc x) { return static_cast<T>(x); }
};

template <>
struct Arithmetic<Bool> {
  using Acc = uint32_t;
  __device__ static Acc widen(Bool x) { return x.byte != 0; }
  __device__ static Bool narrow(Acc x) { return {x != 0}; }
};

template <>
struct Arithmetic<__half> {
  using Acc = float;
  __device__ static Acc widen(__half x) { return __half2float(x); }
  __device__ static __half narrow(Acc x) { return __float2half_rn(x); }
};

template <>
struct Arithmetic<__nv_bfloat16> {
  using Acc = float;
  __device__ static Acc widen(__nv_bfloat16 x) { return __bfloat162float(x); }
  __device__ static __nv_bfloat16 narrow(Acc x) { return __float2bfloat16_rn(x); }
};

template <>
struct Arithmetic<Complex<__half>> {
  using Acc = Complex<float>;
  __device__ static Acc widen(Complex<__half> x) { return {__half2float(x.re), __half2float(x.im)}; }
  __device__ static Complex<__half> narrow(Acc x) { return {__float2half_rn(x.re), __float2half_rn(x.im)}; }
};

template <int kMantissaBits, int kBias, int kOverflow>
struct Arithmetic<Float8<kMantissaBits, kBias, kOverflow>> {
  using T = Float8<kMantissaBits, kBias, kOverflow>;
  using Acc = float;
  __device__ static Acc widen(T x) { return x.to_float(); }
  __device__ static T narrow(Acc x) { return T::from_float(x); }
};

template <typename T>
using Acc = typename Arithmetic<T>::Acc;

template <typename T>
__device__ __forceinline__ Acc<T> widen(T x) {
  return Arithmetic<T>::widen(x);
}

template <typename T>
__device__ __forceinline__ T narrow(Acc<T> x) {
  return Arithmetic<T>::narrow(x);
}

template <typename T>
constexpr bool kIsComplex = false;
template <typename Real>
constexpr bool kIsComplex<Complex<Real>> = true;

template <typename T>
constexpr bool kIsRealFloat =
    std::is_floating_point_v<T> || std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

template <typename A>
A number_as(const Number& number) {
  if constexpr (kIsComplex<A>) {
    return {static_cast<decltype(A::re)>(number.real), static_cast<decltype(A::im)>(number.imag)};
  } else if constexpr (std::is_integral_v<A>) {
    return static_cast<A>(number.integer);
  } else {
    return static_cast<A>(number.real);
  }
}

// a * b + c, fused for real numbers.
template <typename A>
__device__ __forceinline__ A multiply_add(A a, A b, A c) {
  if constexpr (std::is_floating_point_v<A>) {
    return fma(a, b, c);
  } else {
    return a * b + c;
  }
}

template <typename T>
struct Tag {
  using Type = T;
};

// Each dispatch calls f(Tag<T>{}), and covers the dtypes of the one before it.
template <typename F>
void dispatch_real_floats(Dtype dtype, F f) {
  if (dtype == Dtype::Float) return f(Tag<float>{});
  if (dtype == Dtype::BFloat16) return f(Tag<__nv_bfloat16>{});
  if (dtype == Dtype::Half) return f(Tag<__half>{});
  if (dtype == Dtype::Double) return f(Tag<double>{});
  throw std::invalid_argument("torch_csr: this operation has no CUDA kernel for the dtype");
}

template <typename F>
void dispatch_multipliable(Dtype dtype, F f) {
  if (dtype == Dtype::Int8) return f(Tag<uint8_t>{});
  if (dtype == Dtype::Int16) return f(Tag<uint16_t>{});
  if (dtype == Dtype::Int32) return f(Tag<uint32_t>{});
  if (dtype == Dtype::Int64) return f(Tag<unsigned long long>{});
  if (dtype == Dtype::ComplexFloat) return f(Tag<Complex<float>>{});
  if (dtype == Dtype::ComplexDouble) return f(Tag<Complex<double>>{});
  dispatch_real_floats(dtype, f);
}

template <typename F>
void dispatch_addable(Dtype dtype, F f) {
  if (dtype == Dtype::Bool) return f(Tag<Bool>{});
  if (dtype == Dtype::ComplexHalf) return f(Tag<Complex<__half>>{});
  dispatch_multipliable(dtype, f);
}

template <typename F>
void dispatch_all(Dtype dtype, F f) {
  if (dtype == Dtype::E4M3) return f(Tag<Float8<3, 7, 0x7f>>{});
  if (dtype == Dtype::E5M2) return f(Tag<Float8<2, 15, 0x7c>>{});
  if (dtype == Dtype::E4M3Fnuz) return f(Tag<Float8<3, 8, 0x80>>{});
  if (dtype == Dtype::E5M2Fnuz) return f(Tag<Float8<2, 16, 0x80>>{});
  dispatch_addable(dtype, f);
}

}  // namespace aten_csr::kernels
