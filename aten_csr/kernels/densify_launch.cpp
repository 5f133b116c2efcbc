#include <algorithm>

#include "aten_csr/kernels/check_indices.h"
#include "aten_csr/kernels/densify.h"

namespace aten_csr::kernels {

constexpr int kMaxTileBytes = 40 * 1024;
constexpr int kMaxScratchBytes = 32 * 1024;
constexpr int kMaxAdjacentRows = 8 * kThreads;  // Other rows are listed by one thread each.

Tiling choose_tiling(const Densify& job, const Multiprocessors& device) {
  const int resident = std::min(kMaxResidentTiles, device.threads / kThreads);
  const int share = device.shared_bytes / resident - device.reserved_bytes_per_block - kStaticSharedBytes;
  const int budget = std::min(share, kMaxTileBytes) / kLineBytes * kLineBytes;
  // A tile sits in shared memory at its offset within a cache line, so that stores fill whole lines. One more
  // line is for rounding and a single row's list.
  const int bytes = element_bytes(job.dtype), room = budget - 2 * kLineBytes;
  Tiling tiling{};
  tiling.rows = job.a.batch * job.out_rows;
  tiling.width = job.a.cols * job.a.inner;
  if (tiling.width * bytes <= room) {
    const int64_t rows_that_fit = std::max<int64_t>(room / (tiling.width * bytes + row_list_bytes(job)), 1);
    const int64_t rows_to_fill_device = ceil_div(tiling.rows, 2 * device.count);
    const int64_t most_rows = has_adjacent_rows(job) ? kMaxAdjacentRows : kThreads;
    tiling.tile_rows = std::min({rows_that_fit, rows_to_fill_device, most_rows});
    tiling.tile_width = tiling.width;
  } else {
    tiling.tile_rows = 1;
    tiling.tile_width =
        round_up(ceil_div(tiling.width, ceil_div(tiling.width * bytes, room)), kLineBytes / bytes);
  }
  tiling.pieces = ceil_div(tiling.width, tiling.tile_width);
  tiling.tiles = ceil_div(tiling.rows, tiling.tile_rows) * tiling.pieces;
  tiling.cell_bytes = round_up(tiling.tile_rows * tiling.tile_width * bytes, kPackBytes) + kLineBytes;
  tiling.scratch_bytes = std::min(budget, kMaxScratchBytes);
  tiling.shared_bytes =
      std::max(tiling.cell_bytes + tiling.tile_rows * row_list_bytes(job), tiling.scratch_bytes);
  return tiling;
}

bool can_write_tiles(const Densify& job) {
  return job.a.inner == 1 && job.a.cols <= INT32_MAX && is_flat(job.out, job);
}

size_t densify_workspace_bytes(const Densify& job, const Tiling& tiling) {
  if (job.stored_only) return kUnsortedCounts * sizeof(int64_t);
  return can_write_tiles(job) && tiling.pieces > 1 ? tiling.tiles : 0;
}

}  // namespace aten_csr::kernels
