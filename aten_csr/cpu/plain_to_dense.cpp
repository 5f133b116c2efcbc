#include "aten_csr/cpu/plain_to_dense.h"

#include <atomic>
#include <cstring>

#include "aten_csr/cpu/dtypes.h"
#include "aten_csr/cpu/indices.h"
#include "aten_csr/cpu/parallel.h"

namespace aten_csr::cpu {
namespace {

constexpr int64_t kTileBytes = 32 << 10;
constexpr int64_t kMostRowBytes = 256 << 10;
constexpr int64_t kThreadBytes = 256 << 10;  // Less output than this does not pay for waking a thread.
constexpr int64_t kLongRow = 8;

// A few whole rows: their `rows + 1` checked offsets, their matrix's entries, and their part of the output.
template <typename T, typename Index>
struct RowTile {
  const Index *crow, *col;
  const T* values;
  int64_t rows, cols;
  T* out;
};

template <typename T, typename Index>
bool store_by_row(const RowTile<T, Index> tile) {
  int64_t entry = tile.crow[0];
  for (int64_t row = 0; row < tile.rows; ++row) {
    T* line = tile.out + row * tile.cols;
    int64_t previous = -1;
#pragma GCC unroll 2
    for (const int64_t end = tile.crow[row + 1]; entry < end; ++entry) {
      const int64_t column = tile.col[entry];
      if (C10_UNLIKELY(column <= previous || column >= tile.cols)) return false;
      line[column] = tile.values[entry];
      previous = column;
    }
  }
  return true;
}

// The end of a short row is a mispredicted branch. So each row marks its first entry with its own place,
// over the marks of the empty rows before it, and one loop takes the entries of all rows.
template <typename T, typename Index>
bool store_by_marks(const RowTile<T, Index> tile) {
  constexpr int64_t kChunk = 1024;
  uint32_t marks[kChunk], line = 0;
  int64_t row = 0, previous = -1;
  for (int64_t first = tile.crow[0], stop = tile.crow[tile.rows]; first < stop; first += kChunk) {
    const int64_t count = std::min(kChunk, stop - first);
    std::fill_n(marks, count, 0);
    for (; tile.crow[row] < first + count; ++row) marks[tile.crow[row] - first] = row * tile.cols;
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      line = std::max(line, marks[i]);
      const uint64_t column = tile.col[first + i];
      const int64_t place = line + column;
      if (C10_UNLIKELY(column >= static_cast<uint64_t>(tile.cols) || place <= previous)) return false;
      tile.out[place] = tile.values[first + i];
      previous = place;
    }
  }
  return true;
}

template <typename T, typename Index>
bool store(const RowTile<T, Index> tile) {
  const bool has_long_rows = tile.crow[tile.rows] - tile.crow[0] >= kLongRow * tile.rows;
  return has_long_rows ? store_by_row(tile) : store_by_marks(tile);
}

template <typename T>
bool write_rows(const Sparse& a, int64_t matrix, int64_t begin, int64_t rows, T* out) {
  return col_of(a, matrix).visit([&](auto* col) {
    using Index = std::decay_t<decltype(*col)>;
    const Index* crow = crow_of(a, matrix).as<Index>() + begin;
    return store(RowTile<T, Index>{crow, col, values_of<T>(a, matrix), rows, a.cols, out});
  });
}

}  // namespace

bool is_plain_output(const Dense& out) {
  return out.numel() > 0 && out.inner == 1 && out.has_contiguous_matrices() &&
         out.cols * out.data.element_size() <= kMostRowBytes;
}

bool try_plain_to_dense(const Sparse& a, const Dense& out, bool zeroed) {
  check_crow(a);
  const int64_t row_bytes = out.cols * out.data.element_size();
  const int64_t tile_rows = std::min(out.rows, ceil_div(kTileBytes, row_bytes));
  const int64_t tiles = ceil_div(out.rows, tile_rows);
  std::atomic<bool> canonical{true};
  dispatch_size(out.data.element_size(), [&](auto tag) {
    using T = typename decltype(tag)::type;
    T* data = mutable_elements_of<T>(out.data);
    for_each_task(out.batch * tiles, ceil_div(kThreadBytes, tile_rows * row_bytes), [&](int64_t task) {
      if (!canonical.load(std::memory_order_relaxed)) return;
      const int64_t matrix = task / tiles, begin = task % tiles * tile_rows;
      const int64_t rows = std::min(tile_rows, out.rows - begin);
      T* to = data + matrix * out.batch_stride + begin * out.cols;
      if (!zeroed) std::memset(to, 0, rows * row_bytes);
      if (!write_rows(a, matrix, begin, rows, to)) canonical.store(false, std::memory_order_relaxed);
    });
  });
  return canonical;
}

}  // namespace aten_csr::cpu
