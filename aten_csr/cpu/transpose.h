#pragma once

#include "aten_csr/operands.h"

namespace aten_csr::cpu {

// The transpose with its values, in new contiguous tensors. `inner` is 1, and the indices have been checked.
Sparse transposed(const Sparse& a);

}  // namespace aten_csr::cpu
