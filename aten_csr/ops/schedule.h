#pragma once

#include "aten_csr/ops/checks.h"
#include "aten_csr/ops/compressed.h"

namespace aten_csr::ops {

// `schedule`, ready for backend/scheduled.h if its shape suits the lines that `a` compresses.
inline at::Tensor checked_schedule(const char* op, const Compressed& a, const at::Tensor& schedule) {
  common_device(op, {&a.crow, &schedule});
  const int64_t lines = a.crow.size(-1) - 1;
  const bool fits = schedule.is_cpu()
                        ? schedule.dim() == 1 && schedule.size(0) == lines
                        : schedule.dim() == 2 && schedule.size(0) >= lines && schedule.size(1) == 3;
  TORCH_CHECK(fits && schedule.scalar_type() == at::kInt && schedule.is_contiguous(), op,
              ": the schedule does not belong to this pattern");
  return resolve_bits(schedule);
}

}  // namespace aten_csr::ops
