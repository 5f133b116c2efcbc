// Every kernel here gives a thread to each entry, which finds its row by search, so long rows cost no more.
#include "aten_csr/kernels/balance.cuh"
#include "aten_csr/kernels/structure.h"

namespace aten_csr::kernels {
namespace {

__device__ __forceinline__ int64_t source_row(const Selection& selection, int64_t i) {
  const int64_t row = selection.rows[i];
  return row < 0 ? row + selection.a.rows : row;
}

__global__ void __launch_bounds__(kThreads) measure_kernel(const Selection selection, int64_t* lengths) {
  const Csr& a = selection.a;
  bool valid = grid_thread() > 0 || (a.crow[0] == 0 && a.crow[a.rows] == a.nnz);
  for (int64_t i = grid_thread(); i < selection.count; i += grid_threads()) {
    const int64_t row = source_row(selection, i);
    if (in_range(row, a.rows)) {
      lengths[i + 1] = row_span(a, 0, row, valid).size();
    } else {
      lengths[selection.count + 1] = 1;
    }
  }
  assert_indices(valid);
}

__global__ void __launch_bounds__(kThreads)
    copy_rows_kernel(const Selection selection, const int64_t* offsets, int64_t nnz, IndexArray crow,
                     IndexArray col, int64_t* positions) {
  const Csr& a = selection.a;
  if (offsets[selection.count] != nnz) return assert_indices(false);
  for (int64_t i = grid_thread(); i <= selection.count; i += grid_threads()) crow.set(i, offsets[i]);
  bool valid = true;
  for (int64_t entry = grid_thread(); entry < nnz; entry += grid_threads()) {
    const int64_t i =
        first_past(int64_t{0}, selection.count - 1, [&](int64_t r) { return offsets[r + 1] > entry; });
    const int64_t position = a.crow[source_row(selection, i)] + entry - offsets[i], column = a.col[position];
    valid &= in_range(column, a.cols);
    col.set(entry, column);
    positions[entry] = position;
  }
  assert_indices(valid);
}

// A part's work items are its rows + 1 offsets, then its entries.
struct JoinedPart {
  void *crow, *col;
  int64_t rows, cols, nnz;
  int64_t first_row, first_col, first_entry, end_item;
};

constexpr int kPartsPerLaunch = 52;  // Kernel parameters hold 4 KiB.

struct JoinedParts {
  JoinedPart parts[kPartsPerLaunch];
  int count;
};

__global__ void __launch_bounds__(kThreads)
    join_kernel(const __grid_constant__ JoinedParts table, IndexArray crow, IndexArray col) {
  bool valid = true;
  for (int64_t item = grid_thread(); item < table.parts[table.count - 1].end_item; item += grid_threads()) {
    const JoinedPart& part =
        table.parts[first_past(0, table.count - 1, [&](int p) { return table.parts[p].end_item > item; })];
    const int64_t entry = item - (part.end_item - part.nnz);
    if (entry >= 0) {
      const int64_t column = IndexArray{part.col, col.is_64_bit}[entry];
      valid &= in_range(column, part.cols);
      col.set(part.first_entry + entry, part.first_col + column);
      continue;
    }
    const IndexArray offsets{part.crow, crow.is_64_bit};
    const int64_t row = entry + part.rows + 1, offset = offsets[row];
    valid &= (row == 0 ? offset == 0 : offset >= offsets[row - 1]) && (row < part.rows || offset == part.nnz);
    // A part's first offset is the last one of the part before.
    if (row > 0 || part.first_row == 0) crow.set(part.first_row + row, part.first_entry + offset);
  }
  assert_indices(valid);
}

// Returns the rank of `entry` among the entries of `other`, and whether that has the same position.
__device__ __forceinline__ int64_t rank_in(const Csr& own, int64_t entry, const Csr& other, bool& shared,
                                           bool& rises) {
  const int64_t row =
      first_past(int64_t{0}, own.rows - 1, [&](int64_t r) { return own.crow[r + 1] > entry; });
  const int64_t column = own.col[entry], end = other.crow[row + 1];
  rises &= entry == own.crow[row] || own.col[entry - 1] < column;
  const int64_t rank = first_past(other.crow[row], end, [&](int64_t e) { return other.col[e] >= column; });
  shared = rank < end && other.col[rank] == column;
  return rank;
}

__global__ void __launch_bounds__(kThreads)
    rank_kernel(const Csr a, const Csr b, int64_t* links, int64_t* marks) {
  bool rises = true, shared;
  for (int64_t e = grid_thread(); e < a.nnz; e += grid_threads()) links[e] = rank_in(a, e, b, shared, rises);
  for (int64_t e = grid_thread(); e < b.nnz; e += grid_threads()) {
    links[a.nnz + e] = rank_in(b, e, a, shared, rises);
    marks[e + 1] = !shared;
  }
  if (!rises) marks[b.nnz + 1] = 1;
}

// Before a position in the union lie the entries of `a` before it, and those that `b` has added.
__global__ void __launch_bounds__(kThreads) place_kernel(const Csr a, const Csr b, const int64_t* added,
                                                         int64_t* links, IndexArray crow, IndexArray col) {
  for (int64_t r = grid_thread(); r <= a.rows; r += grid_threads()) crow.set(r, a.crow[r] + added[b.crow[r]]);
  for (int64_t e = grid_thread(); e < a.nnz; e += grid_threads()) {
    links[e] = e + added[links[e]];
    col.set(links[e], a.col[e]);
  }
  for (int64_t e = grid_thread(); e < b.nnz; e += grid_threads()) {
    links[a.nnz + e] += added[e];
    if (added[e + 1] > added[e]) col.set(links[a.nnz + e], b.col[e]);
  }
}

}  // namespace

void measure_rows(const Selection& selection, int64_t* lengths, const Queue& queue) {
  measure_kernel<<<striding_grid(selection.count, queue), kThreads, 0, queue.stream>>>(selection, lengths);
}

void copy_rows(const Selection& selection, const int64_t* offsets, int64_t nnz, IndexArray crow,
               IndexArray col, int64_t* positions, const Queue& queue) {
  const unsigned blocks = striding_grid(std::max(nnz, selection.count), queue);
  copy_rows_kernel<<<blocks, kThreads, 0, queue.stream>>>(selection, offsets, nnz, crow, col, positions);
}

void join_patterns(const Csr* parts, int64_t count, bool diagonal, IndexArray crow, IndexArray col,
                   const Queue& queue) {
  int64_t rows = 0, cols = 0, nnz = 0;
  for (int64_t first = 0; first < count; first += kPartsPerLaunch) {
    JoinedParts table{};
    table.count = static_cast<int>(std::min<int64_t>(count - first, kPartsPerLaunch));
    int64_t items = 0;
    for (int p = 0; p < table.count; ++p) {
      const Csr& part = parts[first + p];
      items += part.rows + 1 + part.nnz;
      table.parts[p] = {part.crow.data, part.col.data, part.rows, part.cols, part.nnz,
                        rows,           cols,          nnz,       items};
      rows += part.rows;
      cols += diagonal ? part.cols : 0;
      nnz += part.nnz;
    }
    join_kernel<<<striding_grid(items, queue), kThreads, 0, queue.stream>>>(table, crow, col);
  }
}

void rank_entries(const Csr& a, const Csr& b, int64_t* links, int64_t* marks, const Queue& queue) {
  rank_kernel<<<striding_grid(std::max(a.nnz, b.nnz), queue), kThreads, 0, queue.stream>>>(a, b, links,
                                                                                           marks);
}

void place_entries(const Csr& a, const Csr& b, const int64_t* added, int64_t* links, IndexArray crow,
                   IndexArray col, const Queue& queue) {
  const unsigned blocks = striding_grid(std::max({a.rows, a.nnz, b.nnz}), queue);
  place_kernel<<<blocks, kThreads, 0, queue.stream>>>(a, b, added, links, crow, col);
}

}  // namespace aten_csr::kernels
