// Cuts a product into blocks of rows and slabs of columns, and writes each with alpha, beta and `c` applied.
#include <cstring>
#include <memory>
#include <mutex>
#include <vector>

#include "aten_csr/backend/scheduled.h"
#include "aten_csr/backend/transpose.h"
#include "aten_csr/cpu/dtypes.h"
#include "aten_csr/cpu/memory.h"
#include "aten_csr/cpu/pack.h"
#include "aten_csr/cpu/row_products.h"
#include "aten_csr/cpu/runs.h"
#include "aten_csr/cpu/simd.h"

namespace aten_csr::cpu {
namespace {

constexpr int64_t kSlabColumns = 512;
constexpr int64_t kBlockResults = 8192;
// A longer row is summed in segments of this length, which threads can share.
constexpr int64_t kBlockEntries = 8192;

// Whole rows of the product, in the columns [first, first + width).
struct Block {
  Piece rows;
  int64_t first, width;
};

template <typename T>
struct Scaling {
  using Acc = Accumulator<T>;
  Acc alpha, beta;

  template <int Bytes>
  void write(const Acc* sums, int64_t sums_step, const T* c, int64_t c_step, T* out, int64_t out_step,
             int64_t count) const {
    const Acc a = alpha, b = beta;
    const bool contiguous = kIsReal<T> && sums_step == 1 && out_step == 1;
    if (c == nullptr && contiguous) {
      int64_t i = 0;
      if constexpr (kNarrows<Bytes, T>) {
        for (Vector<float, 8> lanes; i + 8 <= count; i += 8) {
          load<Bytes>(lanes, sums + i);
          lanes *= a;
          narrow(out + i, lanes);
        }
      }
      for (; i < count; ++i) out[i] = T(scaled(a, sums[i]));
    } else if (c == nullptr) {
      for (int64_t i = 0; i < count; ++i) out[i * out_step] = T(scaled(a, sums[i * sums_step]));
    } else if (contiguous && c_step == 1) {
      for (int64_t i = 0; i < count; ++i) out[i] = T(scaled(a, sums[i]) + scaled(b, Acc(c[i])));
    } else {
      for (int64_t i = 0; i < count; ++i) {
        out[i * out_step] = T(scaled(a, sums[i * sums_step]) + scaled(b, Acc(c[i * c_step])));
      }
    }
  }
};

// Writes `sums`, contiguous [rows, width], to the block's place in `out`.
template <int Bytes, typename T>
void write_block(const Block& block, const Accumulator<T>* sums, const Scaling<T>& scaling, const Dense* c,
                 const Dense& out, T* out_data) {
  const Piece& piece = block.rows;
  const int64_t rows = piece.row_end - piece.row_begin;
  const Strides to(out), from(c != nullptr ? *c : out);
  T* corner = out_data + to.at(piece.matrix, piece.row_begin, block.first);
  const T* c_corner =
      c != nullptr ? elements_of<T>(c->data) + from.at(piece.matrix, piece.row_begin, block.first) : nullptr;
  const bool down = block.width == 1 || (rows > 1 && to.row < to.col);
  const int64_t lines = down ? block.width : rows;
  for (int64_t line = 0; line < lines; ++line) {
    scaling.template write<Bytes>(sums + line * (down ? 1 : block.width), down ? block.width : 1,
                                  c != nullptr ? c_corner + line * (down ? from.col : from.row) : nullptr,
                                  down ? from.row : from.col, corner + line * (down ? to.col : to.row),
                                  down ? to.row : to.col, down ? rows : block.width);
  }
}

// The steps that depend on the dtype, so that the rest is compiled once.
struct Arithmetic {
  int64_t accumulator_bytes;
  bool sums_are_final;  // They need no rounding or scaling.
  c10::function_ref<void(void* sums, const void* more, int64_t count)> add;
  c10::function_ref<void(const Block& block, void* sums)> finish;
};

class Product {
 public:
  Product(const Sparse& a, const Dense& b, const MmOptions& options, const Dense& out,
          const Arithmetic& arithmetic)
      : a_(a),
        b_(b),
        out_(out),
        options_(options),
        arithmetic_(arithmetic),
        extreme_(options.reduce == Reduce::Amax || options.reduce == Reduce::Amin),
        element_bytes_(out.data.element_size()),
        out_data_(mutable_elements_of<char>(out.data)) {}

  // `order` lists the rows, or is null.
  void run(const int32_t* order) {
    const int64_t width = std::min(out_.cols, kSlabColumns);
    const int64_t entry_cost = 2 + width * arithmetic_.accumulator_bytes / (extreme_ ? 16 : 64);
    const int64_t slabs = ceil_div(out_.cols, width);
    const auto block_of = [&](const Piece& rows, int64_t slab) {
      return Block{rows, slab * width, std::min(width, out_.cols - slab * width)};
    };
    if (order == nullptr) {
      for_each_row_range(a_, entry_cost, slabs,
                         [&](const Piece& rows, int64_t slab) { run_rows(block_of(rows, slab)); });
    } else {
      const int64_t step = ceil_div(4 * kBlockEntries * a_.rows, a_.rows + a_.nnz);
      for_each_range(a_.batch * slabs, a_.rows, step, [&](int64_t pass, int64_t begin, int64_t end) {
        run_listed_rows(block_of({pass / slabs}, pass % slabs), order + begin, end - begin);
      });
    }
    if (!long_rows_.empty()) run_long_rows();
  }

 private:
  RowProducts prepare(const Block& block, void* results, int64_t results_stride,
                      const Sparse* a = nullptr) const {
    const Piece& piece = block.rows;
    return {a != nullptr ? *a : a_,
            piece,
            b_.rows == 0 ? nullptr
                         : elements_of<char>(b_.data) +
                               (piece.matrix * b_.batch_stride + block.first) * element_bytes_,
            b_.row_stride,
            block.width,
            b_.rows * block.width * element_bytes_ > kCachedBytes,
            results,
            results_stride};
  }

  // Copies a few of `rows` at a time into a matrix of their own, so that the inner loops can look ahead from
  // one row to the next. `range` gives the matrix and the columns.
  void run_listed_rows(const Block& range, const int32_t* rows, int64_t count) {
    const int64_t matrix = range.rows.matrix, most_rows = kBlockResults / range.width;
    const int64_t sums_bytes = range.width * arithmetic_.accumulator_bytes;
    const IndexArray crow = crow_of(a_, matrix), col = col_of(a_, matrix);
    const char* values = elements_of<char>(a_.values) + matrix * a_.values_stride * element_bytes_;
    const auto block_of = [&](int64_t row) {
      return Block{{matrix, row, row + 1, crow[row], crow[row + 1]}, range.first, range.width};
    };
    Sparse few{allocate({most_rows + 1}, at::kLong), allocate({kBlockEntries}, at::kLong),
               allocate({kBlockEntries}, a_.values.scalar_type())};
    few.cols = a_.cols;
    int64_t *few_crow = mutable_elements_of<int64_t>(few.crow),
            *few_col = mutable_elements_of<int64_t>(few.col);
    char* few_values = mutable_elements_of<char>(few.values);
    const std::unique_ptr<char[]> sums(new char[most_rows * sums_bytes]);
    const ColumnCheck checked(a_);

    for (const int32_t* end = rows + count; rows < end; rows += std::max<int64_t>(few.rows, 1)) {
      few_crow[0] = few.rows = few.nnz = 0;
      while (few.rows < std::min(most_rows, end - rows)) {
        const auto ahead = [&](int64_t step) { return rows[std::min(few.rows + step, end - rows - 1)]; };
        prefetch((crow + ahead(16)).as<char>(), 0);
        for (int64_t byte = 0, entry = crow[ahead(8)]; byte < 2 * kCacheLine; byte += kCacheLine) {
          prefetch((col + entry).as<char>(), byte);
          prefetch(values, entry * element_bytes_ + byte);
        }
        const int64_t begin = crow[rows[few.rows]], length = crow[rows[few.rows] + 1] - begin;
        if (few.nnz + length > kBlockEntries) break;
        std::memcpy(few_values + few.nnz * element_bytes_, values + begin * element_bytes_,
                    length * element_bytes_);
        for (int64_t i = 0; i < length; ++i) few_col[few.nnz + i] = checked(col[begin + i]);
        few_crow[++few.rows] = few.nnz += length;
      }
      if (few.rows == 0) run_rows(block_of(*rows));
      sum_rows(prepare({{matrix, 0, few.rows, 0, few.nnz}, range.first, range.width}, sums.get(), range.width,
                       &few));
      for (int64_t i = 0; i < few.rows; ++i) {
        const char* later = corner_of(block_of(rows[std::min(i + 4, few.rows - 1)]));
        for (int64_t byte = 0; byte < range.width * element_bytes_; byte += kCacheLine) prefetch(later, byte);
        arithmetic_.finish(block_of(rows[i]), sums.get() + i * sums_bytes);
      }
    }
  }

  void run_rows(const Block& range) {
    const Piece& all = range.rows;
    const IndexArray crow = crow_of(a_, all.matrix);
    const int64_t most_rows = std::min(kBlockResults / range.width, all.row_end - all.row_begin);
    const bool direct = arithmetic_.sums_are_final && out_.has_contiguous_rows() && !extreme_;
    const int64_t results = most_rows * range.width;
    const std::unique_ptr<char[]> sums(direct ? nullptr : new char[results * arithmetic_.accumulator_bytes]);
    const std::unique_ptr<int64_t[]> winners(extreme_ && options_.winners.defined() ? new int64_t[results]
                                                                                    : nullptr);

    for (int64_t row = all.row_begin, rows = 0; row < all.row_end; row += rows) {
      rows = std::min(most_rows, all.row_end - row);
      while (rows > 1 && crow[row + rows] - crow[row] > kBlockEntries) rows /= 2;
      const Block block{{all.matrix, row, row + rows, crow[row], crow[row + rows]}, range.first, range.width};
      if (extreme_) {
        find_row_extremes(prepare(block, sums.get(), block.width), options_.reduce, winners.get());
        if (winners) write_winners(block, winners.get());
        arithmetic_.finish(block, sums.get());
      } else if (crow[row + rows] - crow[row] > kBlockEntries) {
        const std::lock_guard<std::mutex> lock(long_rows_mutex_);
        long_rows_.push_back(block);
      } else if (direct) {
        sum_rows(prepare(block, corner_of(block), out_.row_stride));
      } else {
        sum_rows(prepare(block, sums.get(), block.width));
        finish(block, sums.get());
      }
    }
  }

  void finish(const Block& block, char* sums) const {
    if (!arithmetic_.sums_are_final || out_.row_stride != 1) return arithmetic_.finish(block, sums);
    pack_rows(sums, {1, block.width}, corner_of(block), out_.col_stride, block.width,
              block.rows.row_end - block.rows.row_begin, element_bytes_);
  }

  char* corner_of(const Block& block) const {
    return out_data_ +
           Strides(out_).at(block.rows.matrix, block.rows.row_begin, block.first) * element_bytes_;
  }

  void run_long_rows() {
    std::vector<Block> segments;
    std::vector<int64_t> first_segments;
    for (const Block& row : long_rows_) {
      first_segments.push_back(segments.size());
      for (int64_t entry = row.rows.entry_begin; entry < row.rows.entry_end; entry += kBlockEntries) {
        segments.push_back(row);
        segments.back().rows.entry_begin = entry;
        segments.back().rows.entry_end = row.rows.clip_end(entry + kBlockEntries);
      }
    }
    const int64_t count = segments.size();
    first_segments.push_back(count);
    const int64_t bytes = std::min(out_.cols, kSlabColumns) * arithmetic_.accumulator_bytes;
    const at::Tensor workspace = allocate({count, bytes}, at::kByte);
    char* partial = mutable_elements_of<char>(workspace);
    for_each_task(count, 1, [&](int64_t i) { sum_rows(prepare(segments[i], partial + i * bytes, 0)); });
    for_each_task(long_rows_.size(), /*grain=*/16, [&](int64_t row) {
      char* sums = partial + first_segments[row] * bytes;
      for (int64_t i = first_segments[row] + 1; i < first_segments[row + 1]; ++i) {
        arithmetic_.add(sums, partial + i * bytes, long_rows_[row].width);
      }
      arithmetic_.finish(long_rows_[row], sums);
    });
  }

  void write_winners(const Block& block, const int64_t* winners) const {
    const auto write = [&](auto* to) {
      for (int64_t row = block.rows.row_begin; row < block.rows.row_end; ++row, winners += block.width) {
        std::copy_n(winners, block.width,
                    to + (block.rows.matrix * out_.rows + row) * out_.cols + block.first);
      }
    };
    const at::Tensor& to = options_.winners;
    to.scalar_type() == at::kLong ? write(mutable_elements_of<int64_t>(to))
                                  : write(mutable_elements_of<int32_t>(to));
  }

  const Sparse& a_;
  const Dense &b_, &out_;
  const MmOptions& options_;
  const Arithmetic& arithmetic_;
  const bool extreme_;
  const int64_t element_bytes_;
  char* const out_data_;
  std::mutex long_rows_mutex_;
  std::vector<Block> long_rows_;
};

template <typename Acc>
void divide_by_row_lengths(const Sparse& a, const Block& block, Acc* sums) {
  const IndexArray crow = crow_of(a, block.rows.matrix);
  for (int64_t row = block.rows.row_begin; row < block.rows.row_end; ++row, sums += block.width) {
    const auto length = static_cast<typename c10::scalar_value_type<Acc>::type>(
        std::max<int64_t>(crow[row + 1] - crow[row], 1));
    for (int64_t i = 0; i < block.width; ++i) sums[i] /= length;
  }
}

template <typename T>
void multiply(const Sparse& a, const Dense& b, const MmOptions& options, const Dense& out,
              const int32_t* order) {
  using Acc = Accumulator<T>;
  const Scaling<T> scaling{to_accumulator<T>(options.alpha), to_accumulator<T>(options.beta)};
  const Dense* c = options.c ? &*options.c : nullptr;
  const bool mean = options.reduce == Reduce::Mean;
  T* out_data = mutable_elements_of<T>(out.data);
  const auto add = [](void* sums, const void* more, int64_t count) {
    for (int64_t i = 0; i < count; ++i) static_cast<Acc*>(sums)[i] += static_cast<const Acc*>(more)[i];
  };
  const auto finish = [&](const Block& block, void* sums) {
    vectorized<kIsReal<T> ? kAvx2Bytes : kPortableBytes>([&](auto bytes) {
      if constexpr (!std::is_integral_v<T>) {
        if (mean) divide_by_row_lengths(a, block, static_cast<Acc*>(sums));
      }
      write_block<decltype(bytes)::value>(block, static_cast<const Acc*>(sums), scaling, c, out, out_data);
    });
  };
  const bool sums_are_final = std::is_same_v<T, Acc> && scaling.alpha == Acc(1) && c == nullptr && !mean;
  const Arithmetic arithmetic{sizeof(Acc), sums_are_final, add, finish};
  Product(a, b, options, out, arithmetic).run(order);
}

// `order` lists the rows, or is null.
void check_and_multiply(const Sparse& a, const Dense& b, const MmOptions& options, const Dense& out,
                        Output output, const int32_t* order) {
  if (out.numel() == 0) return check_indices(a);
  if (!options.transposed) output == Output::Visible ? check_indices(a) : check_crow(a);
  prefer_huge_pages(out);
  const Sparse left = options.transposed ? transpose_with_values(a) : a;
  const Dense right = b.cols == 1 && a.nnz >= b.rows ? with_contiguous_rows(b.transposed()).transposed()
                                                     : with_contiguous_rows(b);
  dispatch_number("mm", out.data.scalar_type(), [&](auto tag) {
    multiply<typename decltype(tag)::type>(left, right, options, out, order);
  });
}

// Whether copying a result costs less than reading the columns from memory once more to check them first.
bool is_cheaper_via_copy(const Sparse& a, const Dense& out) {
  const int64_t column_bytes = a.patterns() * a.nnz * a.col.element_size();
  return column_bytes > kCachedBytes && column_bytes > 3 * out.numel() * out.data.element_size();
}

}  // namespace

void mm(const Sparse& a, const Dense& b, const MmOptions& options, const Dense& out, Output output) {
  if (output == Output::Visible && !options.transposed && is_cheaper_via_copy(a, out)) {
    const at::Tensor result = allocate({out.batch, out.rows, out.cols, 1}, out.data.scalar_type());
    mm(a, b, options, Dense::contiguous(result, out.batch, out.rows, out.cols), Output::Fresh);
    out.as_tensor().copy_(result);
    return;
  }
  check_and_multiply(a, b, options, out, output, nullptr);
}

void scheduled_mm(const Sparse& a, const at::Tensor& schedule, const Dense& b, const MmOptions& options,
                  const Dense& out, Output output) {
  // Narrower rows of `b` gain less than it costs to collect the entries.
  constexpr int64_t kLeastRowBytes = 512;
  if (out.numel() == 0 || !out.has_contiguous_rows() || b.cols * b.data.element_size() < kLeastRowBytes)
    return mm(a, b, options, out, output);
  const int32_t* order = elements_of<int32_t>(schedule);
  TORCH_CHECK(std::all_of(order, order + a.rows, [&](int32_t row) { return 0 <= row && row < a.rows; }),
              "mm: the schedule does not belong to this pattern");
  check_and_multiply(a, b, options, out, output, order);
}

}  // namespace aten_csr::cpu
