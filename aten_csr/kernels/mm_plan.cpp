// The tuning rules of the product. They look at sizes and alignment alone, never at the indices.
#include <algorithm>

#include "aten_csr/kernels/mm.h"

namespace aten_csr::kernels {
namespace {

MmLanes choose_lanes(const Product& p, bool force_spread) {
  if (force_spread || !is_real_float(p.dtype) || is_extreme(p.reduction)) return MmLanes::Spread;
  if (p.n == 1) return MmLanes::Single;
  const int bytes = element_bytes(p.dtype);
  const bool offsets_fit = p.a.cols * p.b.row_stride * bytes / kPackBytes <= UINT32_MAX;
  return has_packed_rows(p.b, p.n, bytes) && offsets_fit ? MmLanes::Packed : MmLanes::Spread;
}

int64_t threads_across(const Product& p, MmLanes lanes) {
  return ceil_div(p.n, lanes == MmLanes::Packed ? kPackBytes / element_bytes(p.dtype) : kSpreadColumns);
}

MmKernel choose_kernel(const Product& p, MmLanes lanes, const Queue& queue) {
  const Csr& a = p.a;
  const bool is_small = a.nnz <= 32 * 1024;
  const bool is_dense = a.nnz / a.rows * 256 >= a.cols;
  const bool fills_device = a.batch * a.rows * threads_across(p, lanes) >= 16 * queue.multiprocessors;
  return is_small || (is_dense && fills_device) ? MmKernel::Rows : MmKernel::Merge;
}

void plan_rows(const Product& p, const Queue& queue, MmPlan& plan) {
  const int64_t teams = p.a.batch * p.a.rows * plan.slabs, mean_row = p.a.nnz / p.a.rows;
  const int64_t device_threads = int64_t{queue.multiprocessors} * kMostRowsThreads;
  plan.team_log2 = plan.group_log2;
  while (plan.team_log2 < ceil_log2(kWarp) && (teams << (plan.team_log2 + 1)) <= device_threads)
    ++plan.team_log2;
  plan.threads =
      mean_row >= 64 && (teams << plan.team_log2) * 4 >= device_threads * 3 ? kMostRowsThreads : kThreads;
  plan.long_row = std::max<int64_t>(4 * mean_row, 8 * kStepEntries << (plan.team_log2 - plan.group_log2));
}

void plan_merge(const Product& p, const Queue& queue, MmPlan& plan) {
  const int groups = kThreads >> plan.group_log2;
  plan.row_weight = plan.lanes == MmLanes::Single ? 1 : 2;
  const int64_t path = p.a.nnz + plan.row_weight * p.a.rows;
  const int most_tile = element_bytes(p.dtype) > 8 ? 1024 : 2048;
  const int64_t fair = p.a.batch * plan.slabs * path / (8 * queue.multiprocessors * groups);
  plan.share = (std::clamp<int64_t>(fair, 4, most_tile / groups) - 1) | 1;
  plan.tile = plan.share * groups;
  plan.tiles = ceil_div(path, plan.tile);
  plan.cuts_first = p.a.batch * plan.slabs * plan.tiles > 32 * queue.multiprocessors;
}

}  // namespace

MmPlan plan_mm(const Product& p, const Queue& queue, MmChoice forced) {
  MmPlan plan{};
  plan.lanes = choose_lanes(p, forced.spread);
  const bool rows_can = is_real_float(p.dtype) && !is_extreme(p.reduction);
  plan.kernel = rows_can ? forced.kernel.value_or(choose_kernel(p, plan.lanes, queue)) : MmKernel::Merge;
  const int64_t across = threads_across(p, plan.lanes);
  plan.group_log2 = across <= 16 ? ceil_log2(across) : plan.lanes == MmLanes::Packed ? 3 : 4;
  plan.slabs = ceil_div(across, 1 << plan.group_log2);
  (plan.kernel == MmKernel::Rows ? plan_rows : plan_merge)(p, queue, plan);
  return plan;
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
