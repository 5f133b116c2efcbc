#pragma once

#include <ATen/core/operator_name.h>

#include <vector>

#include "aten_csr/overrides/override.h"

namespace aten_csr::overrides {

// Sets of dispatch keys. All but kCudaCoo mean the CPU's key and, in a build with CUDA, CUDA's.
enum Keys : unsigned { kStrided = 1, kCompressed = 2, kCudaCoo = 4, kAutograd = 8, kAutocast = 16 };

enum Flags : unsigned {
  kRarelyTaken = 1,  // The handler declines most calls, so those are not counted as fall-backs.
  kOursAlone = 2,    // PyTorch lacks the operator on these layouts, so its errors would not name the cause.
  kFallsBackWholly =
      4,  // The operators that PyTorch's kernel calls are PyTorch's too, or they would undo its lead.
};

// Rows for one operator and key are tried in order. If all decline, PyTorch's own kernel runs.
struct Row {
  std::vector<const char*> ops;
  unsigned keys;
  Handler* handler;
  unsigned flags = 0;
};

std::vector<Row> table();

// Whether a call is on a GPU that this build has no kernels for, and so is PyTorch's. The first one warns.
bool is_on_other_gpu(Arguments arguments);

// Counts a call that reached us through a gate, and so passed no row.
void count_hit(const c10::OperatorName& op);

}  // namespace aten_csr::overrides
