// The tuning rules of the product. They look at sizes and alignment alone, never at the indices.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "aten_csr/kernels/mm.h"

namespace aten_csr::kernels {
namespace {

MmLanes choose_lanes(const Product& p, bool force_spread) {
  if (force_spread || !is_real_float(p.dtype) || is_extreme(p.reduction)) return MmLanes::Spread;
  const int bytes = element_bytes(p.dtype);
  // The two fast layouts keep 32-bit offsets into `b`.
  if (p.n == 1 && p.a.cols > 0 && std::max(p.a.cols, p.b.row_stride * bytes) <= UINT32_MAX)
    return MmLanes::Single;
  const bool offsets_fit = p.a.cols * p.b.row_stride * bytes / kPackBytes <= UINT32_MAX;
  return has_packed_rows(p.b, p.n, bytes) && offsets_fit ? MmLanes::Packed : MmLanes::Spread;
}

int64_t threads_across(const Product& p, MmLanes lanes) {
  return ceil_div(p.n, lanes == MmLanes::Packed ? kPackBytes / element_bytes(p.dtype) : kSpreadColumns);
}

// Rows is up to twice as fast as Merge on even rows, and up to three times as slow on uneven ones. The
// launches that let the device choose pay once the work outlasts them.
bool deserves_rival(const Product& p, MmLanes lanes) {
  return lanes != MmLanes::Single && p.a.patterns() == 1 && p.a.nnz >= 16 * p.a.rows &&
         p.a.batch * p.a.nnz >= (6 << 20) / threads_across(p, lanes);
}

// Rows leaves a long row to one block, so it is chosen only where no row can be much longer than the mean, or
// where all the work is little. For a few columns its single launch counts for more. Sparser matrices may be
// banded, and then only Merge finds the rows of `b` in L1.
MmKernel choose_kernel(const Product& p, MmLanes lanes, const Queue& queue) {
  const Csr& a = p.a;
  const int64_t across = threads_across(p, lanes), mean_row = a.nnz / a.rows;
  const bool is_little = a.nnz <= 32 * 1024 && (a.nnz * across <= 1024 * 1024 || a.rows < kThreads);
  if (is_little && std::min(a.nnz, a.cols) <= 4096 && mean_row <= 256) return MmKernel::Rows;
  const int64_t most_skew = across <= 4 && a.cols <= 16 * 1024 ? 256 : 32;
  const bool fills_device = a.batch * a.rows * ceil_div(across, kWarp) >= 8 * queue.multiprocessors;
  return mean_row >= 16 && a.cols <= most_skew * mean_row && fills_device ? MmKernel::Rows : MmKernel::Merge;
}

// Wide slabs read the entries fewer times; narrow ones keep more rows of `b` in L2.
int choose_group_log2(const Product& p, const MmPlan& plan, const Queue& queue) {
  const int64_t across = threads_across(p, plan.lanes);
  const bool is_long_rowed = p.a.nnz >= 16 * p.a.rows;
  // A narrow slab leaves a team several groups for a row that is longer than the rest.
  if (plan.kernel == MmKernel::Rows && !is_long_rowed && p.a.rows >= kThreads)
    return std::min(ceil_log2(across), 3);
  if (across <= 16) return ceil_log2(across);
  // Slabs that split a cache line of the output write it at different times, which short rows cannot hide.
  const bool splits_lines = p.n * element_bytes(p.dtype) % 128 != 0;
  if (splits_lines && (across <= kWarp || !is_long_rowed)) return 5;
  const auto slab_bytes = [&](int log2) { return p.a.cols * kPackBytes << log2; };
  int log2 = 5;
  if (plan.kernel == MmKernel::Merge && slab_bytes(5) > queue.l2_bytes / 4) log2 = 4;
  if (plan.lanes == MmLanes::Packed && slab_bytes(4) > (is_long_rowed ? 8 : 2) * queue.l2_bytes) log2 = 3;
  // Halve a slab that would leave many threads without a column.
  while (log2 > 3 && round_up(across, 1 << log2) * 3 > round_up(across, 8) * 4) --log2;
  return log2;
}

void plan_rows(const Product& p, const Queue& queue, MmPlan& plan) {
  const int64_t teams = p.a.batch * p.a.rows * plan.slabs, mean_row = plan.mean_row;
  const int64_t device_threads = int64_t{queue.multiprocessors} * kMostRowsThreads;
  const int64_t team_entries = plan.lanes == MmLanes::Single ? kVectorEntries : 2 * kStepEntries;
  // Add groups to a team while the device has idle threads, or the mean row has work for them.
  plan.team_log2 = plan.group_log2;
  while ((1 << plan.team_log2) < kWarp && ((teams << (plan.team_log2 + 1)) * 2 <= device_threads * 3 ||
                                           (team_entries << (plan.team_log2 - plan.group_log2)) < mean_row)) {
    ++plan.team_log2;
  }
  const bool reuses_b =
      mean_row >= 64 && plan.group_log2 >= 3 && (teams << plan.team_log2) * 4 >= device_threads * 3;
  plan.threads = reuses_b ? kMostRowsThreads : kThreads;
  plan.long_row =
      std::max<int64_t>(longest_usual_row(mean_row), 8 * kStepEntries << (plan.team_log2 - plan.group_log2));
  // Long rows tend to stand together. A step of the golden ratio deals them out evenly over the blocks.
  plan.row_step = mean_row >= 16 && p.a.rows <= INT32_MAX ? std::max<int64_t>(p.a.rows * 0.618, 1) : 1;
  while (std::gcd(plan.row_step, p.a.rows) != 1) ++plan.row_step;
}

// The part of the path that a group takes: as much as shared memory holds, unless that leaves the device
// idle.
int choose_share(const Product& p, const MmPlan& plan, const Queue& queue) {
  // Wide entries and partial results must still fit the 48 KiB that every device offers.
  const int most_tile = (element_bytes(p.dtype) > 8 ? 3 : is_extreme(p.reduction) ? 6 : 8) * kThreads;
  const int groups = kThreads >> plan.group_log2, most = most_tile / groups - 1;
  const int64_t path = p.a.nnz + plan.row_weight * p.a.rows,
                resident_groups = 4 * queue.multiprocessors * groups;
  const int64_t work = p.a.batch * plan.slabs * path, waves = ceil_div(work, resident_groups * most);
  // An odd share spreads the groups over the banks of shared memory.
  if (waves <= 4)
    return std::min<int64_t>(std::max<int64_t>(ceil_div(work, resident_groups * waves), 3) | 1, most);
  // Where rows are alike, whole rows keep the groups in step, and neighbours find each other's loads in L1.
  const double row_path = static_cast<double>(path) / p.a.rows;
  constexpr int kReachOfL1 = 64;
  const double rows = std::floor(std::min(most, kReachOfL1) / row_path);
  return row_path >= 24 && rows >= 1 ? std::lround(rows * row_path) : most;
}

void plan_merge(const Product& p, const Queue& queue, MmPlan& plan) {
  plan.row_weight = plan.lanes == MmLanes::Single ? 2 : kStepEntries;
  const int64_t path = p.a.nnz + plan.row_weight * p.a.rows;
  if (plan.lanes == MmLanes::Single) {
    const int64_t warps = int64_t{queue.multiprocessors} * (vector_warps(element_bytes(p.dtype)) - 1);
    plan.tile =
        std::clamp<int64_t>(ceil_div(path, std::max<int64_t>(warps / p.a.batch, 1)), 2 * kWarp, 1 << 24);
  } else {
    plan.share = choose_share(p, plan, queue);
    plan.tile = plan.share * (kThreads >> plan.group_log2);
    plan.cuts_first = p.a.batch * plan.slabs * path > int64_t{16} * queue.multiprocessors * plan.tile;
  }
  plan.tiles = ceil_div(path, plan.tile);
}

MmPlan plan_kernel(const Product& p, MmKernel kernel, MmLanes lanes, bool has_rival, const Queue& queue) {
  MmPlan plan{};
  plan.kernel = kernel;
  plan.lanes = lanes;
  plan.has_rival = has_rival;
  plan.mean_row = p.a.nnz / p.a.rows;
  plan.group_log2 = choose_group_log2(p, plan, queue);
  plan.slabs = ceil_div(threads_across(p, lanes), 1 << plan.group_log2);
  (kernel == MmKernel::Rows ? plan_rows : plan_merge)(p, queue, plan);
  return plan;
}

}  // namespace

MmPlan plan_mm(const Product& p, const Queue& queue, size_t spare_bytes, MmChoice forced) {
  const MmLanes lanes = choose_lanes(p, forced.spread);
  const auto plan = [&](MmKernel kernel, bool has_rival) {
    return plan_kernel(p, kernel, lanes, has_rival, queue);
  };
  if (!is_real_float(p.dtype) || is_extreme(p.reduction)) return plan(MmKernel::Merge, false);
  if (forced.kernel) return plan(*forced.kernel, forced.has_rival && lanes != MmLanes::Single);
  const MmKernel kernel = choose_kernel(p, lanes, queue);
  return plan(kernel, kernel == MmKernel::Rows && deserves_rival(p, lanes) &&
                          mm_workspace(p, plan(MmKernel::Merge, true)).bytes <= spare_bytes);
}

MmPlan plan_rival(const Product& p, const MmPlan& rows, const Queue& queue) {
  return plan_kernel(p, MmKernel::Merge, rows.lanes, true, queue);
}

MergeWorkspace mm_workspace(const Product& p, const MmPlan& plan) {
  if (plan.kernel != MmKernel::Merge) return {};
  constexpr size_t kPairBytes = 2 * sizeof(int64_t);
  const size_t state_bytes = is_extreme(p.reduction) ? kPairBytes : std::max(element_bytes(p.dtype), 4);
  const size_t tiles = p.a.batch * plan.tiles,
               partial_bytes = round_up(tiles * p.n * state_bytes, kPackBytes);
  const size_t seams = (tiles + p.a.batch) * kPairBytes, heads = seams + tiles * kPairBytes;
  return {0, seams, heads, heads + partial_bytes, heads + 2 * partial_bytes};
}

}  // namespace aten_csr::kernels
