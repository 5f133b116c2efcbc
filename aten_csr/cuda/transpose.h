#pragma once

#include "aten_csr/backend.h"

namespace aten_csr::cuda {

// The transpose with its values, for use inside one operation: its indices are as narrow as they can be.
Sparse transpose_with_values(const Sparse& a);

}  // namespace aten_csr::cuda
