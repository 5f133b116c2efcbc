// Products that follow a schedule: ready-made work items, in an order in which neighbours share columns.
// They take one matrix of float32 or a half type. Dense inputs have packed rows, of under 2^32 packs in all.
#pragma once

#include "aten_csr/kernels/mm.h"
#include "aten_csr/kernels/sampled_mm.h"

namespace aten_csr::kernels {

// row_order.py repeats these.
constexpr int kChunkEntries = 8, kLongRow = 128;

// A row, or a piece of a long one: chunks of the entries from `begin` to `end`. The pieces of a row take its
// chunks in turns, so that each sweeps all the columns, as its neighbours do.
struct WorkItem {
  int32_t target;  // The row, or the number of rows plus the piece's number, or -1 for padding at the end.
  int32_t begin, end;
};

// A piece's row, or -1 for padding, and the numbers [first, end) of that row's pieces.
struct RowPiece {
  int32_t row, first, end;
};

// `item_count` is the number of rows plus `piece_count`, and under 2^30.
struct Schedule {
  const WorkItem* items;
  const RowPiece* pieces;
  int item_count, piece_count;
};

// The rows of `b` are padded to whole packs. `sums` has room for one such row of floats for each piece.
void scheduled_mm(const Product& product, const Schedule& schedule, float* sums, const Queue& queue);

// Ignores alpha and beta.
void scheduled_sampled_mm(const SampledProduct& product, const Schedule& schedule, const Queue& queue);

}  // namespace aten_csr::kernels
