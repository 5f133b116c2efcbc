// The tuning rules of the product. They look at sizes and alignment alone, never at the indices.
#include <algorithm>
#include <cmath>

#include "aten_csr/kernels/mm.h"

namespace aten_csr::kernels {
namespace {

constexpr int kLineBytes = 128, kSectorBytes = 32;
constexpr int kShortRows = 16;      // Below this mean length, Rows serves only small products.
constexpr int kLongRows = 20;       // The mean length from which a row is worth a team of its own.
constexpr int kMostSkew = 32;       // Rows copes with a row of this many times the mean length.
constexpr int kFewPacks = 5 << 19;  // Loading so many takes about as long as the host needs for a call.
constexpr int kFewWaves = 4;        // Up to so many, tiles are sized to fill the last wave.

bool is_real_sum(const Product& p) {
  return is_real_float(p.dtype) && !is_extreme(p.reduction);
}

int64_t row_bytes(const Product& p) {
  return p.n * element_bytes(p.dtype);
}

int64_t mean_row_of(const Csr& a) {
  return a.nnz / a.rows;
}

int64_t path_of(const Csr& a) {
  return a.nnz + kRowWeight * a.rows;
}

// The threads that cover a row of the output, at a pack or kSpreadColumns columns each.
int64_t threads_across(const Product& p, MmLanes lanes = MmLanes::Packed) {
  return lanes == MmLanes::Spread ? ceil_div(p.n, kSpreadColumns) : ceil_div(row_bytes(p), kPackBytes);
}

int64_t packs_to_load(const Product& p) {
  return p.a.batch * p.a.nnz * threads_across(p);
}

// Three more launches take about 4 us.
bool outlasts_launches(const Product& p) {
  return packs_to_load(p) >= (6 << 20);
}

// All but Spread keep 32-bit offsets into `b`.
MmLanes choose_lanes(const Product& p) {
  if (!is_real_sum(p)) return MmLanes::Spread;
  const int bytes = element_bytes(p.dtype);
  if (p.n == 1 && p.a.cols > 0 && std::max(p.a.cols, p.b.row_stride * bytes) <= UINT32_MAX)
    return MmLanes::Single;
  if (p.a.cols * p.b.row_stride * bytes / 8 > UINT32_MAX) return MmLanes::Spread;
  if (has_packed_rows(p.b, p.is_b_padded ? p.b.row_stride : p.n, bytes)) return MmLanes::Packed;
  const bool has_pairs = p.dtype == Dtype::Float && p.n == 2 && p.b.col_stride == 1 &&
                         reinterpret_cast<uintptr_t>(p.b.data) % 8 == 0 &&
                         (p.b.row_stride | p.b.batch_stride) % 2 == 0;
  return has_pairs ? MmLanes::Pair : MmLanes::Spread;
}

// A second launch would take longer than the product, and even a full row would not hold a block up for long.
bool is_little(const Product& p) {
  const Csr& a = p.a;
  const int64_t across = threads_across(p), mean_row = mean_row_of(a);
  return a.nnz * across <= (mean_row >= kLongRows ? kFewPacks : 1 << 20) && a.nnz <= 320 * 1024 &&
         mean_row <= 256 && std::min(a.nnz, a.cols) * std::min<int64_t>(across, 8) <= 160 * 1024;
}

// The rows are not short, and even a full one is at most `skew` times as long as the mean.
bool has_bounded_skew(const Csr& a, int skew) {
  return mean_row_of(a) >= kShortRows && a.cols <= skew * mean_row_of(a);
}

// No row can be much longer than the mean. For a few columns, Rows' single launch counts for more, except in
// a sizeable square matrix. That is likely a graph, with uneven rows.
bool is_fairly_dense(const Product& p) {
  const Csr& a = p.a;
  const bool takes_skew =
      threads_across(p) <= 4 && a.cols <= 16 * 1024 && (a.rows != a.cols || packs_to_load(p) <= kFewPacks);
  return has_bounded_skew(a, (takes_skew ? 8 : 1) * kMostSkew);
}

// Weights gain from Rows down to a density of about 1%, though less, so the product must be narrow or larger.
// A square matrix that sparse is more likely a graph, which would only pay for the choice.
bool may_be_sparse_weight(const Product& p, const Queue& queue) {
  const Csr& a = p.a;
  return a.rows != a.cols && a.rows >= 8 * queue.multiprocessors &&
         (threads_across(p) <= 4 || packs_to_load(p) >= (16 << 20)) && has_bounded_skew(a, 4 * kMostSkew);
}

// Rows is up to twice as fast as Merge where long rows are even and share columns, as in pruned weights. On
// uneven rows it is up to three times as slow. So the device chooses, if the product is long enough.
MmChoice choose_kernel(const Product& p, const Queue& queue) {
  const Csr& a = p.a;
  if (!is_real_sum(p)) return {MmKernel::Merge};
  if (is_little(p)) return {MmKernel::Rows};
  const bool fills_device =
      a.batch * a.rows * ceil_div(threads_across(p), kWarp) >= 8 * queue.multiprocessors;
  const bool device_chooses = p.n > 1 && a.patterns() == 1 && outlasts_launches(p);
  const bool suits_rows = is_fairly_dense(p) || (device_chooses && may_be_sparse_weight(p, queue));
  return fills_device && suits_rows ? MmChoice{MmKernel::Rows, false, device_chooses}
                                    : MmChoice{MmKernel::Merge};
}

// The rows of one large block stay in step, and share the most through L1.
bool has_large_blocks(const Product& p) {
  return is_fairly_dense(p) && threads_across(p) >= 16 && mean_row_of(p.a) >= 64 && outlasts_launches(p);
}

// The threads that cover what is left for the last slab.
int last_group_log2(int64_t across, int group_log2) {
  return ceil_log2((across - 1) % (1 << group_log2) + 1);
}

// The width of the slabs with the least cost. A slab costs its threads, with or without a column, plus a pass
// over the entries.
int choose_group_log2(const Product& p, const MmLaunch& config, const Queue& queue) {
  const int64_t across = threads_across(p, config.lanes);
  if (across <= 8) return ceil_log2(across);
  // A narrow slab leaves a team several groups for a row that is longer than the rest.
  if (config.kernel == MmKernel::Rows && config.mean_row < kShortRows && p.a.rows >= kThreads) return 3;
  const bool is_long_rowed = config.mean_row >= kLongRows;
  const bool keeps_lines = config.lanes == MmLanes::Packed &&
                           p.b.row_stride * element_bytes(p.dtype) % kLineBytes == 0 &&
                           (is_long_rowed || row_bytes(p) % kLineBytes == 0);
  const auto cost = [&](int log2) -> int64_t {
    const int64_t slabs = ceil_div(across, 1 << log2), width = 1 << log2;
    const int64_t threads = (slabs - 1) * width + (1 << last_group_log2(across, log2));
    if (config.kernel == MmKernel::Rows) {
      // Large blocks run one to a multiprocessor, so their waves count.
      const int64_t waves = ceil_div(p.a.batch * slabs * ceil_div(p.a.rows, kWarp), queue.multiprocessors);
      return has_large_blocks(p) ? waves * (threads + 3 * slabs) * kWarp / slabs : threads + 3 * slabs;
    }
    // Slabs that split cache lines fetch and write those twice.
    if (!keeps_lines) return threads + slabs * (is_long_rowed ? 8 : 16);
    // Rows of this length may be a mesh's, which gain more from wide slabs than a graph's from narrow ones.
    const bool may_be_mesh = is_long_rowed && config.mean_row <= 32 && p.a.cols * kLineBytes > queue.l2_bytes;
    const bool outgrows_l2 = log2 > 3 && p.a.cols * kPackBytes * width > queue.l2_bytes && !may_be_mesh;
    return (threads + (config.mean_row < 128 ? 2 * slabs : 0)) * (outgrows_l2 ? 2 : 1);
  };
  return std::min({3, 4, 5}, [&](int x, int y) { return cost(x) < cost(y); });
}

void configure_rows(const Product& p, const Queue& queue, MmLaunch& config) {
  const int64_t teams = p.a.batch * p.a.rows * config.slabs;
  const int64_t device_threads = int64_t{queue.multiprocessors} * kMaxRowsThreads;
  // Double a team while the device has idle threads, or the mean row has more than 8 entries for each thread.
  config.team_log2 = config.group_log2;
  while ((1 << config.team_log2) < kWarp && ((teams << (config.team_log2 + 1)) * 2 <= device_threads * 3 ||
                                             (8 << config.team_log2) < config.mean_row)) {
    ++config.team_log2;
  }
  // Entries of 16 bytes must fit the 48 KiB of shared memory that every device offers.
  const bool has_wide_entries = config.lanes == MmLanes::Spread || p.dtype == Dtype::Double;
  // Narrow rows share little within a block, and small blocks end together more closely. But a square matrix
  // may hide a full row among even ones, which would hold up a small block.
  const bool is_narrow = config.device_chooses && threads_across(p, config.lanes) <= 8;
  const int64_t most_threads = has_large_blocks(p)    ? kMaxRowsThreads >> has_wide_entries
                               : !is_narrow           ? kThreads
                               : p.a.rows == p.a.cols ? 2 * kThreads
                                                      : kThreads / 2;
  config.threads =
      std::clamp<int64_t>(int64_t{1} << (ceil_log2(p.a.rows) + config.team_log2), 2 * kWarp, most_threads);
  config.row_blocks = ceil_div(p.a.rows, config.threads >> config.team_log2);
  config.long_row = std::max<int64_t>(config.mean_row * 3 / 2 + 16,
                                      8 * kStepEntries << (config.team_log2 - config.group_log2));
}

// The length of the merge path that a group takes: as much as shared memory holds, unless that leaves the
// device idle.
int choose_share(const Product& p, const MmLaunch& config, const Queue& queue) {
  // Wide entries and partial results must still fit the 48 KiB that every device offers.
  const int bytes = element_bytes(p.dtype);
  const bool takes_more =
      config.lanes != MmLanes::Spread && (bytes == 2 || (bytes == 4 && config.group_log2 <= 3));
  const int most_tile = (bytes > 8 ? 3 : is_extreme(p.reduction) ? 6 : takes_more ? 12 : 8) * kThreads;
  const int groups = kThreads >> config.group_log2, most = most_tile / groups - 1;
  const int resident_blocks =
      p.dtype == Dtype::Float && config.lanes != MmLanes::Spread && is_plain(p) ? 5 : 4;
  const int64_t resident_groups = resident_blocks * queue.multiprocessors * groups;
  const int64_t work = p.a.batch * config.slabs * path_of(p.a);
  // The rows of a slab of `b` that half of L2 holds, and the share at which the running blocks read so many.
  // An odd share spreads the groups over the banks of shared memory.
  const int64_t cached_rows =
      queue.l2_bytes / 2 / std::min<int64_t>(row_bytes(p), kPackBytes << config.group_log2);
  const auto cached_share = [&](int64_t rows_of_whole_path) {
    return cached_rows * path_of(p.a) / rows_of_whole_path / resident_groups | 1;
  };
  const auto share_for = [&](int64_t waves) { return ceil_div(work, resident_groups * waves) | 1; };
  int64_t share = most;
  if (const int64_t waves = ceil_div(work, resident_groups * most); waves <= kFewWaves) {
    share = share_for(waves);
  } else if (p.a.cols > cached_rows) {
    // If most entries lie near the diagonal, the running blocks read about as many rows of `b` as they hold
    // rows of `a`. Shorter tiles keep those in L2, but below 5/8 of the length other matrices lose too much.
    share = std::clamp<int64_t>(cached_share(p.a.rows), most * 5 / 8 | 1, most);
  }
  // A wave over a small matrix spans several slabs. If those outgrow L2, more waves take fewer at a time.
  const bool only_slabs_fit = p.a.cols <= 2 * cached_rows && p.a.cols * config.slabs > 2 * cached_rows;
  if (only_slabs_fit && p.a.nnz >= 2 * p.a.cols && share > 1.8 * cached_share(p.a.cols))
    share = share_for(std::llround(static_cast<double>(work) / (resident_groups * cached_share(p.a.cols))));
  return std::clamp<int64_t>(share, std::min(3, most), most);
}

// In a tile of even rows, teams take a row each in turns. Of the sizes that keep them busy, the one with the
// fewest steps for a row is chosen.
void configure_teams(const Product& p, MmLaunch& config, bool has_many_tiles) {
  const double row = static_cast<double>(p.a.nnz) / p.a.rows + kRowWeight;
  const int full_tile = config.tile;
  double fewest_steps = 0;
  for (int log2 = config.group_log2; (1 << log2) <= kWarp; ++log2) {
    // A slightly shorter tile spares a nearly empty last turn. Among few tiles, it could add a wave.
    const int teams = kThreads >> log2,
              shorter = (static_cast<int>(full_tile / row + 1) / teams * teams - 1) * row;
    const int tile = has_many_tiles && shorter >= full_tile * 0.85 ? shorter : full_tile;
    const int rows = std::ceil(tile / row), turns = rows / teams + 1;
    const double steps =
        turns * (ceil_div(config.mean_row, kStepEntries << (log2 - config.group_log2)) + 1.) / rows;
    if (turns * teams > 1.5 * tile / row || (config.has_teams && steps >= fewest_steps)) continue;
    config.has_teams = true, config.team_log2 = log2, config.tile = tile, fewest_steps = steps;
  }
}

void configure_merge(const Product& p, const Queue& queue, MmLaunch& config) {
  const int64_t path = path_of(p.a);
  if (config.lanes == MmLanes::Single) {
    const int64_t warps = int64_t{queue.multiprocessors} * (vector_warps(element_bytes(p.dtype)) - 1);
    config.tile =
        std::clamp<int64_t>(ceil_div(path, std::max<int64_t>(warps / p.a.batch, 1)), 2 * kWarp, 1 << 24);
  } else {
    config.tile = choose_share(p, config, queue) * (kThreads >> config.group_log2);
    const int64_t blocks_each = p.a.batch * config.slabs * path / config.tile / queue.multiprocessors;
    config.cuts_first = blocks_each >= 16;
    if (config.lanes != MmLanes::Spread && config.mean_row >= 12 && config.mean_row <= 256)
      configure_teams(p, config, blocks_each > 5 * kFewWaves);
  }
  config.tiles = ceil_div(path, config.tile);
}

// If slabs three cache lines wide outgrow L2, `b` should go in narrower ones, and those pay only if they
// split no line. A copy with whole lines is repaid from about 32 reads of each row.
bool gains_from_whole_lines(const Product& p, const Queue& queue) {
  const int64_t stride_bytes = p.b.row_stride * element_bytes(p.dtype);
  return stride_bytes % kLineBytes != 0 && stride_bytes > 2 * kLineBytes && row_bytes(p) >= kLineBytes &&
         p.a.cols * 3 * kLineBytes > queue.l2_bytes && p.a.nnz > 32 * p.a.cols;
}

MmLaunch configure_kernel(const Product& p, const MmChoice& choice, const Queue& queue) {
  MmLaunch config{};
  config.kernel = *choice.kernel;
  config.lanes = choice.spread ? MmLanes::Spread : choose_lanes(p);
  config.device_chooses = choice.device_chooses;
  config.mean_row = mean_row_of(p.a);
  // The denser the matrix, the more Rows gains, and the less even its rows need be.
  config.usual_spread = config.mean_row / (p.a.cols <= 12 * config.mean_row ? 2 : 4);
  // Where the device has not found the rows even, they may be sorted by length. But short rows on a
  // column-major `b` gain more from the cache lines that neighbours share.
  const bool shares_lines = p.n > 1 && p.b.col_stride > 1 && config.mean_row < kShortRows;
  config.interleaves = config.kernel == MmKernel::Rows && !choice.device_chooses && !shares_lines;
  config.group_log2 = choose_group_log2(p, config, queue);
  config.slabs = ceil_div(threads_across(p, config.lanes), 1 << config.group_log2);
  config.last_group_log2 = last_group_log2(threads_across(p, config.lanes), config.group_log2);
  (config.kernel == MmKernel::Rows ? configure_rows : configure_merge)(p, queue, config);
  return config;
}

}  // namespace

MmLaunch configure_mm(const Product& p, const Queue& queue, size_t spare_bytes, MmChoice choice) {
  if (!choice.kernel || !is_real_sum(p)) {
    choice = choose_kernel(p, queue);
    if (choice.device_chooses &&
        mm_workspace(p, configure_merge_after_rows(p, choice, queue)).bytes > spare_bytes)
      choice = {is_fairly_dense(p) ? MmKernel::Rows : MmKernel::Merge};
  }
  choice.device_chooses &= p.n > 1;
  return configure_kernel(p, choice, queue);
}

MmLaunch configure_merge_after_rows(const Product& p, MmChoice forced, const Queue& queue) {
  return configure_kernel(p, {MmKernel::Merge, forced.spread, true}, queue);
}

int64_t choose_padded_stride(const Product& p, const Queue& queue, MmChoice forced) {
  if (!is_real_sum(p) || forced.spread || p.n == 1 || p.a.nnz == 0 || p.b.row_stride == 0) return 0;
  const int64_t bytes = row_bytes(p), lines = round_up(bytes, kLineBytes);
  if (gains_from_whole_lines(p, queue)) return lines / element_bytes(p.dtype);
  if (choose_lanes(p) != MmLanes::Spread) return 0;
  // Spread takes up to twice as long as Packed, so a copy pays if its rows are read several times.
  const int64_t padded = bytes <= kPackBytes      ? kPackBytes
                         : lines * 4 <= bytes * 5 ? lines
                                                  : round_up(bytes, kSectorBytes);
  const double break_even = bytes <= kPackBytes ? 3 : element_bytes(p.dtype) == 2 ? 5 : 10;
  const double least_reads = break_even * padded / bytes;
  // In Spread an entry costs about as much as two threads' loads. The limit is where the copy's launch is
  // repaid, which is sooner for narrow rows.
  const bool outlasts_copy =
      p.a.batch * p.a.nnz * (threads_across(p, MmLanes::Spread) + 2) >= (bytes <= kLineBytes ? 10 : 15) << 19;
  const bool pays = p.a.nnz >= least_reads * p.a.cols && outlasts_copy && !is_little(p);
  return pays || forced.kernel ? padded / element_bytes(p.dtype) : 0;
}

MergeWorkspace mm_workspace(const Product& p, const MmLaunch& config) {
  if (config.kernel != MmKernel::Merge) return {};
  constexpr size_t kPairBytes = 2 * sizeof(int64_t);
  const size_t state_bytes = is_extreme(p.reduction) ? kPairBytes : std::max(element_bytes(p.dtype), 4);
  const size_t tiles = p.a.batch * config.tiles,
               partial_bytes = round_up(tiles * p.n * state_bytes, kPackBytes);
  const size_t seams = (tiles + p.a.batch) * kPairBytes, heads = seams + tiles * kPairBytes;
  return {0, seams, heads, heads + partial_bytes, heads + 2 * partial_bytes};
}

}  // namespace aten_csr::kernels
