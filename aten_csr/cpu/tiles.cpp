#include "aten_csr/cpu/tiles.h"

#include <limits>

#include "aten_csr/cpu/dtypes.h"
#include "aten_csr/cpu/memory.h"

namespace aten_csr::cpu {
namespace {

constexpr int64_t kTileBytes = 65536;

// Whole rows, or a part of one row.
struct Tile {
  int64_t matrix, row_begin, row_end, col_begin, col_end;
};

void for_each_tile(const Dense& out, c10::function_ref<void(const Tile&)> run) {
  const int64_t cells = ceil_div(kTileBytes, out.inner * out.data.element_size());
  if (out.cols <= 2 * cells) {
    for_each_range(
        out.batch, out.rows, ceil_div(cells, out.cols),
        [&](int64_t matrix, int64_t begin, int64_t end) { run({matrix, begin, end, 0, out.cols}); });
  } else {
    for_each_range(out.batch * out.rows, out.cols, cells, [&](int64_t row, int64_t begin, int64_t end) {
      run({row / out.rows, row % out.rows, row % out.rows + 1, begin, end});
    });
  }
}

void for_each_line(const Tile& tile, const Dense& x, const Dense& out,
                   c10::function_ref<void(const Line&)> run) {
  struct Axis {
    int64_t count, x_step, out_step;
  };
  const Axis given[] = {{out.inner, x.inner_stride, out.inner_stride},
                        {tile.col_end - tile.col_begin, x.col_stride, out.col_stride},
                        {tile.row_end - tile.row_begin, x.row_stride, out.row_stride}};
  Axis axes[] = {{1, 1, 1}, {1, 0, 0}, {1, 0, 0}};
  Axis* last = axes;
  for (const Axis& axis : given) {
    if (axis.count == 1) continue;
    if (axis.x_step == last->count * last->x_step && axis.out_step == last->count * last->out_step) {
      last->count *= axis.count;
    } else {
      if (last->count > 1) ++last;
      *last = axis;
    }
  }
  const int64_t x_start = Strides(x).at(tile.matrix, tile.row_begin, tile.col_begin);
  const int64_t out_start = Strides(out).at(tile.matrix, tile.row_begin, tile.col_begin);
  for (int64_t i = 0; i < axes[2].count; ++i) {
    for (int64_t j = 0; j < axes[1].count; ++j) {
      run({x_start + i * axes[2].x_step + j * axes[1].x_step, axes[0].x_step,
           out_start + i * axes[2].out_step + j * axes[1].out_step, axes[0].out_step, axes[0].count});
    }
  }
}

}  // namespace

void write_tiles(const Sparse& a, const CanonicalRows& rows, const Dense& x, const Dense& out,
                 c10::function_ref<void(const Line&)> background,
                 c10::function_ref<void(const Piece&)> entries) {
  if (out.numel() == 0) return;
  if (out.rows > 1 && out.cols > 1 && out.row_stride < out.col_stride) {
    // Memory runs across the sparse rows, so no tile suits both steps.
    const Dense x_turned = x.transposed(), out_turned = out.transposed();
    for_each_tile(out_turned,
                  [&](const Tile& tile) { for_each_line(tile, x_turned, out_turned, background); });
    for_each_piece(a, scatter_cost(a), entries);
    return;
  }
  for_each_tile(out, [&](const Tile& tile) {
    for_each_line(tile, x, out, background);
    if (tile.col_end - tile.col_begin == out.cols) {
      entries({tile.matrix, tile.row_begin, tile.row_end, 0, std::numeric_limits<int64_t>::max()});
    } else {
      entries(rows.find(tile.matrix, tile.row_begin, tile.col_begin, tile.col_end));
    }
  });
}

Dense with_contiguous_rows(const Dense& x) {
  if (x.has_contiguous_rows() || x.numel() == 0) return x;
  const int64_t batch = x.batch_stride == 0 ? 1 : x.batch, rows = x.row_stride == 0 ? 1 : x.rows,
                cols = x.cols;
  Dense packed =
      Dense::contiguous(allocate({batch, rows, cols}, x.data.scalar_type()), x.batch, x.rows, cols);
  packed.row_stride = rows == 1 ? 0 : cols;
  packed.batch_stride = batch == 1 ? 0 : rows * cols;
  dispatch_size(x.data.element_size(), [&](auto tag) {
    using T = typename decltype(tag)::type;
    constexpr int64_t kSide = 16;
    const T* from = elements_of<T>(x.data);
    T* to = mutable_elements_of<T>(packed.data);
    const int64_t step = kSide * ceil_div(kTileBytes, kSide * cols * sizeof(T));
    for_each_range(batch, rows, step, [&](int64_t matrix, int64_t begin, int64_t end) {
      const Strides strides(x);
      const int64_t width = cols;
      for (int64_t first = 0; first < width; first += kSide) {
        const int64_t last = std::min(first + kSide, width);
        for (int64_t row = begin; row < end; ++row) {
          T* line = to + (matrix * rows + row) * width;
          for (int64_t col = first; col < last; ++col) line[col] = from[strides.at(matrix, row, col)];
        }
      }
    });
  });
  return packed;
}

}  // namespace aten_csr::cpu
