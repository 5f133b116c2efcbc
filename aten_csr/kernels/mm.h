// Sparse times dense: the arguments, the plan that chooses a kernel for them, and the launch.
#pragma once

#include <optional>

#include "aten_csr/kernels/types.h"

namespace aten_csr::kernels {

// out = alpha * reduce(a, b) + beta * c, with `n` columns. The output is not empty.
struct Product {
  Dtype dtype = Dtype::Float;
  Csr a;
  Strided b, c, out;  // `c` may be null, or `out`.
  int64_t n = 0;
  Number alpha, beta;
  Reduction reduction = Reduction::Sum;
  IndexArray winners;  // May be null. Laid out as [batch * rows, winners_stride].
  int64_t winners_stride = 0;
};

enum class MmKernel {
  Merge,  // Equal shares of rows plus entries, then a second launch for the rows that were cut.
  Rows,   // A team of threads for each row, in one launch. Sums and means of real floats only.
};

// What a thread holds of an output row. Only Spread takes every dtype, reduction and stride.
enum class MmLanes {
  Single,  // The only column.
  Packed,  // 16 adjacent bytes.
  Spread,  // kSpreadColumns columns, a group's width apart.
};

constexpr int kSpreadColumns = 4;
constexpr int kStepEntries = 4;    // Rows of `b` that a thread loads before it uses the first.
constexpr int kVectorEntries = 8;  // The same for a vector, whose elements are small.
constexpr int kMostRowsThreads = 1024;

// The warps in a block of the Merge kernel for a vector: as many as have the registers for two chunks of
// entries. Their shared memory stays within 32 KiB, since the next size would take as much again from L1.
constexpr int vector_warps(int element_bytes) {
  return element_bytes > 4 ? 12 : 16;
}

ATEN_CSR_HOST_DEVICE int64_t longest_usual_row(int64_t mean_row) {
  return mean_row * 3 / 2 + 16;
}

// A group of threads shares each entry and covers one slab of the output's columns.
struct MmPlan {
  MmKernel kernel;
  MmLanes lanes;
  int group_log2;
  int64_t slabs, mean_row;
  bool has_rival;  // Both kernels are launched, and the device picks one: see mm_choice.cuh.

  // Merge: a group takes `share` of the path, so a block takes `tile`. For a vector, a warp takes `tile`.
  int row_weight, share, tile;
  int64_t tiles;    // Per matrix.
  bool cuts_first;  // Search for the tiles' borders once, in a launch of its own.

  // Rows: a team is one or more groups. A row longer than `long_row` is left to the whole block.
  int team_log2, threads;
  int64_t long_row;
  int64_t row_step;  // Between neighbouring teams, modulo the rows.
};

struct MmChoice {
  std::optional<MmKernel> kernel;
  bool spread = false, has_rival = false;
};

// `forced` is followed where the product allows it. Rows gets no rival that needs over `spare_bytes`.
MmPlan plan_mm(const Product& product, const Queue& queue, size_t spare_bytes, MmChoice forced = {});

// The Merge plan that follows a Rows plan with a rival.
MmPlan plan_rival(const Product& product, const MmPlan& rows, const Queue& queue);

// Where the Merge kernel keeps what its two or three launches hand on, as offsets into the workspace.
struct MergeWorkspace {
  size_t cuts, seams, heads, tails, bytes;
};

MergeWorkspace mm_workspace(const Product& product, const MmPlan& plan);

void mm_merge(const Product& product, const MmPlan& plan, void* workspace, const Queue& queue);
void mm_rows(const Product& product, const MmPlan& plan, const Queue& queue);

inline bool is_extreme(Reduction reduction) {
  return reduction == Reduction::Amax || reduction == Reduction::Amin;
}

}  // namespace aten_csr::kernels
