#pragma once

#include "aten_csr/kernels/types.h"

namespace aten_csr::kernels {

// out[entry] = alpha * dot(x[row], y[col]) + beta * values[entry], over `depth` elements.
// `a` has entries, and null values if beta is 0. Fastest when the rows of `x` and `y` are contiguous.
struct SampledProduct {
  Dtype dtype = Dtype::Float;
  Csr a;
  Strided x, y;
  int64_t depth = 0;
  Number alpha, beta;
  void* out = nullptr;
};

void sampled_mm(const SampledProduct& product, const Queue& queue);

}  // namespace aten_csr::kernels
