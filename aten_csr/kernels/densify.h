// Writing a sparse matrix into a dense one: what to_dense and add share.
#pragma once

#include "aten_csr/kernels/types.h"

namespace aten_csr::kernels {

// out = a, x + scale * a, or scale * x + a. The output is not empty.
struct Densify {
  Dtype dtype = Dtype::Float;
  Csr a;
  IndexArray rows;       // The rows to take, or null for all.
  int64_t out_rows = 0;  // Per matrix.
  Strided x, out;        // `x` is null for to_dense.
  Number scale;
  bool scales_x = false;
  // Writes only the stored positions, with the work split by entries. `x` may then be `out`; `rows` must be
  // null.
  bool stored_only = false;
};

// The output as [batch * out_rows, cols * inner], cut into runs of whole rows or into pieces of one row.
struct Tiling {
  int64_t rows, width, pieces, tiles;
  int tile_rows, tile_width;
  int cell_bytes, shared_bytes;  // The tile writer's shared memory: for the tile's elements, and in all.
  int scratch_bytes;             // That of the slow path, which is no more.
};

// The figures of a device, as in cudaDeviceProp, that decide how many blocks run at once.
struct Multiprocessors {
  int count, threads, shared_bytes, reserved_bytes_per_block;
};

// Leaves room for kMaxResidentTiles blocks on a multiprocessor, or as many as it has threads for.
Tiling choose_tiling(const Densify& job, const Multiprocessors& device);

// Whether the output and the indices allow the fast tile writer.
bool can_write_tiles(const Densify& job);

size_t densify_workspace_bytes(const Densify& job, const Tiling& tiling);

void to_dense(const Densify& job, const Tiling& tiling, void* workspace, const Queue& queue);
void add(const Densify& job, const Tiling& tiling, void* workspace, const Queue& queue);

constexpr int kLineBytes = 128;
constexpr int kMaxResidentTiles = 5;
constexpr int kStaticSharedBytes = 256;  // A bound on what the tile writer declares, rounding included.

// Whether each output row's entries follow those of the row before.
ATEN_CSR_HOST_DEVICE bool has_adjacent_rows(const Densify& job) {
  return job.a.batch == 1 && job.rows.data == nullptr;
}

// For each row of a tile.
inline int row_list_bytes(const Densify& job) {
  return sizeof(uint16_t) + (has_adjacent_rows(job) ? 0 : sizeof(int64_t) + sizeof(uint8_t));
}

ATEN_CSR_HOST_DEVICE bool is_flat(const Strided& view, const Densify& job) {
  return (job.a.cols == 1 || view.col_stride == 1) && (job.out_rows == 1 || view.row_stride == job.a.cols) &&
         (job.a.batch == 1 || view.batch_stride == job.out_rows * job.a.cols);
}

}  // namespace aten_csr::kernels
