// From dtypes to as few C++ types as will do: copies go by size, and integers are unsigned, so they wrap.
#pragma once

#include <c10/core/Scalar.h>
#include <c10/core/ScalarType.h>

#include <cstdint>
#include <type_traits>

namespace aten_csr::cpu {

template <typename T>
struct Tag {
  using type = T;
};

struct Bits128 {
  uint64_t low, high;
};

template <typename T>
constexpr bool kIsComplex = c10::is_complex<T>::value;

template <typename T>
constexpr bool kIsReal = !kIsComplex<T> && !std::is_integral_v<T>;

// The type in which sums and products of T are formed.
template <typename T>
using Accumulator = std::conditional_t<
    std::is_integral_v<T>, std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>,
    std::conditional_t<kIsComplex<T>, c10::complex<std::conditional_t<sizeof(T) == 16, double, float>>,
                       std::conditional_t<sizeof(T) == 8, double, float>>>;

template <typename T>
Accumulator<T> to_accumulator(const c10::Scalar& scalar) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<Accumulator<T>>(scalar.type() == c10::kUInt64 ? scalar.toUInt64() : scalar.toLong());
  } else {
    return scalar.to<Accumulator<T>>();
  }
}

// Leaves out a factor of 1, because (1 + 0i) * Inf has a NaN part.
template <typename Acc>
Acc scaled(Acc factor, Acc value) {
  return kIsComplex<Acc> && factor == Acc(1) ? value : factor * value;
}

[[noreturn]] inline void refuse_dtype(const char* operation, c10::ScalarType dtype) {
  C10_THROW_ERROR(NotImplementedError, c10::str(operation, " is not implemented for ", dtype));
}

template <typename Function>
void dispatch_unsigned(int64_t bytes, const Function& function) {
  if (bytes == 1) return function(Tag<uint8_t>{});
  if (bytes == 2) return function(Tag<uint16_t>{});
  if (bytes == 4) return function(Tag<uint32_t>{});
  TORCH_INTERNAL_ASSERT(bytes == 8);
  function(Tag<uint64_t>{});
}

// A type that copies an element of `bytes` bytes.
template <typename Function>
void dispatch_size(int64_t bytes, const Function& function) {
  if (bytes == 16) return function(Tag<Bits128>{});
  dispatch_unsigned(bytes, function);
}

// The dtypes of products.
template <typename Function>
void dispatch_number(const char* operation, c10::ScalarType dtype, const Function& function) {
  if (dtype == c10::kFloat) return function(Tag<float>{});
  if (dtype == c10::kDouble) return function(Tag<double>{});
  if (dtype == c10::kHalf) return function(Tag<c10::Half>{});
  if (dtype == c10::kBFloat16) return function(Tag<c10::BFloat16>{});
  if (dtype == c10::kComplexFloat) return function(Tag<c10::complex<float>>{});
  if (dtype == c10::kComplexDouble) return function(Tag<c10::complex<double>>{});
  if (!c10::isIntegralType(dtype, /*includeBool=*/false)) refuse_dtype(operation, dtype);
  dispatch_unsigned(c10::elementSize(dtype), function);
}

// The dtypes of dense `add`.
template <typename Function>
void dispatch_addable(const char* operation, c10::ScalarType dtype, const Function& function) {
  if (dtype == c10::kBool) return function(Tag<bool>{});
  if (dtype == c10::kComplexHalf) return function(Tag<c10::complex<c10::Half>>{});
  dispatch_number(operation, dtype, function);
}

}  // namespace aten_csr::cpu
