#pragma once

#include "aten_csr/ops/compressed.h"

namespace aten_csr::ops {

// `recompress` of one matrix that only products will read: its indices may be narrower than `a`'s.
Compressed recompress_factor(const Compressed& a);

}  // namespace aten_csr::ops
