// Copies between sequences and the rows of a padded array, as bytes.
#pragma once

#include "aten_csr/kernels/types.h"

namespace aten_csr::kernels {

struct Sequence {
  const void* data;
  int64_t bytes;
};

struct Padded {
  void* data;
  int64_t rows, row_bytes;
  int unit_bytes;         // A power of two up to kPackBytes that divides every address and size.
  char fill[kPackBytes];  // The padding element, repeated.
};

// As many sequences as fit a kernel's parameters.
constexpr int kSequencesPerLaunch = 240;

// One launch, for a table in device memory. `padded` is not empty.
void pad_from_device_table(const Sequence* table, const Padded& padded, const Queue& queue);

// One launch for each kSequencesPerLaunch of a table on the host, which may be freed on return.
void pad_from_host_table(const Sequence* table, const Padded& padded, const Queue& queue);

// Sequence i is the steps [offsets[i], offsets[i + 1]) of `values`, and at most `length` of them.
struct Ragged {
  void* values;
  IndexArray offsets;  // Untrusted.
  int64_t total, length, step_bytes;
};

// Both assert that `offsets` is well formed. `padded` may be empty.
void pad_rows(const Ragged& ragged, const Padded& padded, const Queue& queue);
void unpad_rows(const Ragged& ragged, const Padded& padded, const Queue& queue);

}  // namespace aten_csr::kernels
