// The usual to_dense, in one pass that checks each entry as it stores it.
#pragma once

#include "aten_csr/operands.h"

namespace aten_csr::cpu {

// Whether `out` has entries of one value, in contiguous rows that fit the cache.
bool is_plain_output(const Dense& out);

// `out` must be plain, and is cleared unless it is `zeroed`. Returns false, with `out` half written, if a
// column is out of range or out of order.
bool try_plain_to_dense(const Sparse& a, const Dense& out, bool zeroed);

}  // namespace aten_csr::cpu
