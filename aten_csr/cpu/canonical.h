// The rows of a sparse matrix as to_dense and add need them: checked, sorted and free of duplicates.
#pragma once

#include "aten_csr/cpu/indices.h"
#include "aten_csr/cpu/parallel.h"

namespace aten_csr::cpu {

// Reads `a` in place if it is canonical already, and works on a copy if not.
class CanonicalRows {
 public:
  // `selection`, if defined, lists the rows to take. Only those are read and checked.
  explicit CanonicalRows(const Sparse& a, const at::Tensor& selection = {});

  // The entries of one row whose columns lie in [col_begin, col_end).
  Piece find(int64_t matrix, int64_t row, int64_t col_begin, int64_t col_end) const;

  // Calls `visit(row, column, the entry's values)` for the entries of `piece`.
  template <typename T, typename Visit>
  void for_each_entry(const Piece piece, const Visit visit) const {
    const IndexArray begin = begin_of(piece.matrix), end = end_of(piece.matrix),
                     col = col_of(a_, piece.matrix);
    const T* values = values_of<T>(a_, piece.matrix);
    const int64_t inner = a_.inner;
    for (int64_t row = piece.row_begin; row < piece.row_end; ++row) {
      const int64_t stop = piece.clip_end(end[row]);
      for (int64_t entry = piece.clip_begin(begin[row]); entry < stop; ++entry) {
        visit(row, col[entry], values + entry * inner);
      }
    }
  }

 private:
  IndexArray begin_of(int64_t matrix) const { return crow_of(a_, matrix); }
  IndexArray end_of(int64_t matrix) const {
    return ends_.defined() ? IndexArray(ends_) + matrix * a_.crow_stride : begin_of(matrix) + 1;
  }

  bool select_and_test_canonical(const at::Tensor& selection);
  void sort_and_merge();

  Sparse a_;
  at::Tensor ends_;  // If defined, rows end here, not where the next begins. Laid out as `a_.crow`.
};

}  // namespace aten_csr::cpu
