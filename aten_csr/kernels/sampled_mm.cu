#include "aten_csr/kernels/balance.cuh"
#include "aten_csr/kernels/numeric.cuh"
#include "aten_csr/kernels/sampled_mm.h"

namespace aten_csr::kernels {
namespace {

constexpr int kTogether = 4;  // Neighbouring entries, which mostly share their row of `x`.

// A group of threads splits the depth, and takes `group_entries` entries in each of `rounds` rounds.
struct SampledPlan {
  int group_log2, group_entries, rounds;

  ATEN_CSR_HOST_DEVICE int round_entries() const { return (kThreads >> group_log2) * group_entries; }
};

template <typename T>
struct One {
  static constexpr int kSize = 1;
  T items[1];
};

template <typename T, typename Unit>
__global__ void __launch_bounds__(kThreads)
    sampled_kernel(const SampledProduct p, const SampledPlan plan, Acc<T> alpha, Acc<T> beta, bool scales) {
  const EntryTile tile = find_entry_tile(p.a, plan.round_entries() * plan.rounds);
  const int group = 1 << plan.group_log2, member = threadIdx.x & (group - 1), leader = lane_id() - member;
  const int64_t units = p.depth / Unit::kSize;
  const int64_t x_step = Unit::kSize == 1 ? p.x.col_stride : 1,
                y_step = Unit::kSize == 1 ? p.y.col_stride : 1;
  bool valid = true;
  for (int64_t base = tile.entries.begin; base < tile.entries.end; base += plan.round_entries()) {
    // Each entry is located by one member, which also writes its result. The others stand in for row 0.
    const int64_t entry = base + (threadIdx.x >> plan.group_log2) * plan.group_entries + member;
    const bool owns = member < plan.group_entries && entry < tile.entries.end;
    const int64_t col = owns ? p.a.col_of(tile.matrix)[entry] : 0;
    valid &= in_range(col, p.a.cols);
    const auto* own_x = reinterpret_cast<const Unit*>(p.x.at<T>(tile.matrix, owns ? tile.row_of(entry) : 0));
    const auto* own_y = reinterpret_cast<const Unit*>(p.y.at<T>(tile.matrix, valid ? col : 0));
    Acc<T> result{};
    for (int first = 0; first < plan.group_entries; first += kTogether) {
      const Unit *x[kTogether], *y[kTogether];
      Acc<T> sums[kTogether];
#pragma unroll
      for (int u = 0; u < kTogether; ++u) {
        x[u] = shuffle(own_x, leader + first + u);
        y[u] = shuffle(own_y, leader + first + u);
        sums[u] = Acc<T>{};
      }
      const auto add = [&](int u, const Unit& left, const Unit& right) {
#pragma unroll
        for (int j = 0; j < Unit::kSize; ++j) {
          sums[u] = multiply_add(widen(left.items[j]), widen(right.items[j]), sums[u]);
        }
      };
      const bool share_row = x[0] == x[1] && x[0] == x[2] && x[0] == x[3];
      if (__all_sync(kAllLanes, share_row)) {
#pragma unroll 2
        for (int64_t k = member; k < units; k += group) {
          const Unit left = load_cached(x[0] + k * x_step);
#pragma unroll
          for (int u = 0; u < kTogether; ++u) add(u, left, load_cached(y[u] + k * y_step));
        }
      } else {
#pragma unroll 1
        for (int64_t k = member; k < units; k += group) {
#pragma unroll
          for (int u = 0; u < kTogether; ++u)
            add(u, load_cached(x[u] + k * x_step), load_cached(y[u] + k * y_step));
        }
      }
      // Two exchanges leave member m with sum m % 4 alone, which then takes one shuffle a level.
      const auto fold = [&](Acc<T> low, Acc<T> high, int bit) {
        return (member & bit ? high : low) + shuffle(member & bit ? low : high, lane_id() ^ bit);
      };
      Acc<T> sum = fold(fold(sums[0], sums[1], 1), fold(sums[2], sums[3], 1), 2);
      for (int distance = kTogether; distance < group; distance *= 2)
        sum = sum + shuffle(sum, lane_id() ^ distance);
      if (member / kTogether == first / kTogether) result = sum;
    }
    if (!owns) continue;
    if (scales) result = alpha * result;
    if (p.a.values != nullptr)
      result = multiply_add(beta, widen(p.a.values_of<T>(tile.matrix)[entry]), result);
    static_cast<T*>(p.out)[tile.matrix * p.a.nnz + entry] = narrow<T>(result);
  }
  assert_indices(valid);
  assert_rows(p.a);
}

SampledPlan plan_sampled(int64_t entries, int64_t units, const Queue& queue) {
  const int64_t device_threads = int64_t{queue.multiprocessors} * 4 * kThreads;
  if (entries >= 2 * device_threads) {
    const int group_log2 = units <= 4 ? 2 : 3;
    return {group_log2, 1 << group_log2, entries >= 32 * device_threads ? 4 : 1};
  }
  int group_log2 = 2;
  while ((1 << group_log2) < std::min<int64_t>(units, kWarp) &&
         (group_log2 < 3 || (entries << group_log2) < kTogether * device_threads)) {
    ++group_log2;
  }
  return {group_log2, kTogether, 1};
}

template <typename T, typename Unit>
void launch(const SampledProduct& p, const Queue& queue) {
  const SampledPlan plan = plan_sampled(p.a.batch * p.a.nnz, p.depth / Unit::kSize, queue);
  const unsigned blocks = grid_size(count_entry_tiles(p.a, plan.round_entries() * plan.rounds));
  sampled_kernel<T, Unit><<<blocks, kThreads, 0, queue.stream>>>(
      p, plan, number_as<Acc<T>>(p.alpha), number_as<Acc<T>>(p.beta), !p.alpha.is_one());
}

}  // namespace

void sampled_mm(const SampledProduct& p, const Queue& queue) {
  dispatch_multipliable(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if constexpr (kIsRealFloat<T>) {
      if (has_packed_rows(p.x, p.depth, sizeof(T)) && has_packed_rows(p.y, p.depth, sizeof(T))) {
        return launch<T, Pack<T>>(p, queue);
      }
    }
    launch<T, One<T>>(p, queue);
  });
}

}  // namespace aten_csr::kernels
