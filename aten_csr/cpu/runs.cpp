#include "aten_csr/cpu/runs.h"

#include "aten_csr/cpu/simd.h"

namespace aten_csr::cpu {
namespace {

// A row's number is written this many times at once, and the next row overwrites the excess.
constexpr int64_t kBurst = 16;

template <typename Index>
void walk(const Piece piece, const Index* begin, const Index* end, IndexArray col,
          c10::function_ref<void(const Run&)> visit) {
  alignas(64) int64_t rows[kRunEntries + kBurst];
  int64_t first = 0, count = 0;
  const auto flush = [&] {
    (col + first).visit([=](auto* typed) { prefetch_stream(typed, count * sizeof(*typed)); });
    if (count > 0) visit({piece.matrix, first, count, rows, col + first});
    first += std::exchange(count, 0);
  };
  for (int64_t row = piece.row_begin; row < piece.row_end; ++row) {
    const int64_t start = piece.clip_begin(begin[row]);
    int64_t left = std::max<int64_t>(piece.clip_end(end[row]) - start, 0);
    if (start != first + count) {
      flush();
      first = start;
    }
    do {
      const int64_t taken = std::min(left, kRunEntries - count);
      int64_t* next = rows + count;
      count += taken;
      left -= taken;
      do {
        for (int64_t i = 0; i < kBurst; ++i) next[i] = row;
        next += kBurst;
      } while (next < rows + count);
      if (count == kRunEntries) flush();
    } while (left > 0);
  }
  flush();
}

template <typename Index>
void locate_entries(const Run run, const Index* col, const Strides strides, int64_t* __restrict offsets) {
  const auto offset_of = [&](int64_t row) { return strides.at(run.matrix, row, 0); };
  if (strides.col != 1) {
    for (int64_t i = 0; i < run.count; ++i) offsets[i] = offset_of(run.rows[i]) + col[i] * strides.col;
  } else if (run.rows[0] != run.rows[run.count - 1]) {
    for (int64_t i = 0; i < run.count; ++i) offsets[i] = offset_of(run.rows[i]) + col[i];
  } else {
    const int64_t row = offset_of(run.rows[0]);
    for (int64_t i = 0; i < run.count; ++i) offsets[i] = row + col[i];
  }
}

}  // namespace

void Run::locate(Strides strides, int64_t* offsets) const {
  col.visit([&](auto* typed) { vectorized([&](auto) { locate_entries(*this, typed, strides, offsets); }); });
}

void for_each_run(const Piece& piece, IndexArray begin, IndexArray end, IndexArray col,
                  c10::function_ref<void(const Run&)> visit) {
  begin.visit([&](auto* typed) {
    using Index = std::decay_t<decltype(*typed)>;
    vectorized([&](auto) { walk(piece, typed, end.as<Index>(), col, visit); });
  });
}

}  // namespace aten_csr::cpu
