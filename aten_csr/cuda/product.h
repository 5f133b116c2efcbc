// What the products with and without a schedule share.
#pragma once

#include "aten_csr/backend/mm.h"
#include "aten_csr/cuda/launch.h"
#include "aten_csr/kernels/mm.h"

namespace aten_csr::cuda {

inline kernels::Product product_of(const Sparse& a, const Dense& b, const MmOptions& options,
                                   const Dense& out) {
  const kernels::Strided target = mutable_strided_of(out);
  return {dtype_of(out.data),
          csr_of(a),
          strided_of(b),
          options.c ? strided_of(*options.c) : kernels::Strided{},
          target,
          out.cols,
          number_of(options.alpha),
          number_of(options.beta),
          reduction_of(options.reduce),
          mutable_index_array(options.winners),
          out.cols};
}

}  // namespace aten_csr::cuda
