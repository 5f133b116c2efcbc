// Sparse times dense: the arguments, the choice of a kernel and its launch configuration.
//
// The merge path (Merrill and Garland's SpMV) is the sequence of all entries and row ends of a matrix; equal
// lengths of it are equal work, however long the rows are. A slab is a range of the output's columns. A group
// is the threads of a warp that take the same entries and cover one slab between them. A team is the groups
// that share a row.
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
  bool is_b_padded = false;  // Its rows may be read up to a whole pack.
};

enum class MmKernel {
  Merge,  // Equal shares of the merge path, then a fix-up launch for the rows that were split.
  Rows,   // A team of threads for each row, in one launch. Sums and means of real floats only.
};

// Which columns of an output row a thread accumulates. Only Spread takes every dtype, reduction and stride.
enum class MmLanes {
  Single,  // The only column.
  Pair,    // Both columns, in float32.
  Packed,  // 16 adjacent bytes.
  Spread,  // kSpreadColumns columns, a group's width apart.
};

constexpr int kSpreadColumns = 4;
constexpr int kStepEntries = 4;    // Rows of `b` that a thread loads before it uses the first.
constexpr int kVectorEntries = 8;  // The same for a vector, whose elements are small.
constexpr int kRowWeight = 2;      // The length of a row's end on the merge path.
constexpr int kMaxRowsThreads = 1024;

// The warps in a block of the Merge kernel for a vector: as many as have registers for two chunks of entries.
// They use at most 32 KiB of shared memory, since the next carve-out would take 32 KiB more from L1.
constexpr int vector_warps(int element_bytes) {
  return element_bytes > 4 ? 12 : 16;
}

// A kernel and its launch configuration.
struct MmLaunch {
  MmKernel kernel;
  MmLanes lanes;
  int group_log2, last_group_log2;  // The last slab may be narrower than the others.
  int team_log2;
  int64_t slabs, mean_row;
  bool device_chooses;   // Both kernels are launched, and the device picks one: see mm_choice.cuh.
  int64_t usual_spread;  // How far the length of a usual row may be from the mean.

  // Merge: the length on the merge path of a block's work (for a vector, a warp's).
  int tile;
  int64_t tiles;    // Per matrix.
  bool cuts_first;  // Search for the tiles' borders once, in a launch of its own.
  bool has_teams;   // Teams take the rows of a tile if those are even.

  // Rows: threads per block. A row longer than `long_row` is summed by the whole block.
  int threads;
  int64_t long_row;
  int64_t row_blocks;  // Per slab.
  bool interleaves;    // Neighbouring rows, which may all be long, go to different blocks.
};

struct MmChoice {
  std::optional<MmKernel> kernel;
  bool spread = false, device_chooses = false;
};

// `forced` is followed where the product allows it. The device gets the choice only if the Merge kernel's
// workspace fits in `spare_bytes`.
MmLaunch configure_mm(const Product& product, const Queue& queue, size_t spare_bytes, MmChoice forced = {});

// The row stride, in elements, of a padded copy of `b` that would speed up the product. 0 if none would.
int64_t choose_padded_stride(const Product& product, const Queue& queue, MmChoice forced = {});

// The second launch, where the first has `device_chooses`.
MmLaunch configure_merge_after_rows(const Product& product, MmChoice forced, const Queue& queue);

// The byte offsets in the workspace of the arrays of `MergeBuffers`, and its size.
struct MergeWorkspace {
  size_t cuts, seams, heads, tails, bytes;
};

MergeWorkspace mm_workspace(const Product& product, const MmLaunch& config);

void mm_merge(const Product& product, const MmLaunch& config, void* workspace, const Queue& queue);
void mm_rows(const Product& product, const MmLaunch& config, const Queue& queue);

inline bool is_extreme(Reduction reduction) {
  return reduction == Reduction::Amax || reduction == Reduction::Amin;
}

// Whether the sums are stored as they are, and a tile's rows are within 32-bit offsets.
inline bool is_plain(const Product& p) {
  return p.reduction == Reduction::Sum && p.alpha.is_one() && p.c.data == nullptr && p.out.col_stride == 1 &&
         p.out.row_stride < (1 << 20);
}

}  // namespace aten_csr::kernels
