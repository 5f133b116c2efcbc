// Large fresh tensors cost more in page faults than in arithmetic. These functions cut that cost on Linux.
#pragma once

#include "aten_csr/operands.h"

namespace aten_csr::cpu {

// An uninitialised CPU tensor, on huge pages if it is large.
at::Tensor allocate(at::IntArrayRef sizes, at::ScalarType dtype);

// A hint for an output that is about to be written in full.
void prefer_huge_pages(const Dense& out);

// Zeroes a large fresh output as calloc does, by leaving it to the system to supply zero pages on first use.
// Returns false if the caller has to write the zeros.
bool zero_lazily(const Dense& out);

}  // namespace aten_csr::cpu
