// Regrouping entries by another index with a stable sort: the transpose of CSR, and CSR from COO.
#pragma once

#include "aten_csr/kernels/types.h"

namespace aten_csr::kernels {

// `patterns` matrices of `nnz` > 0 entries become `rows` x `cols` CSR matrices in contiguous arrays.
// Each entry brings along either its value, or its old position into `order`.
struct Regroup {
  int64_t patterns = 1, rows = 0, cols = 0, nnz = 0;
  IndexArray crow, col, order;
  void* values = nullptr;
  int value_bytes = 0;  // At most kMostCarriedBytes.

  static constexpr int kMostCarriedBytes = 4;
};

size_t regroup_workspace_bytes(const Regroup& to);

// `a.batch` is `to.patterns`.
void transpose(const Csr& a, const Regroup& to, void* workspace, const Queue& queue);

void sort_coo(IndexArray row, IndexArray col, const void* values, const Regroup& to, void* workspace,
              const Queue& queue);

// `crow` for a list of rows that claims to be sorted, which this asserts.
void compress_sorted_rows(IndexArray row, int64_t nnz, int64_t rows, IndexArray crow, const Queue& queue);

}  // namespace aten_csr::kernels
