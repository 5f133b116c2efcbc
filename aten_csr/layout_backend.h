// What `cpu` and `cuda` each implement for the layout helpers, under the rules of backend.h.
#pragma once

#include <c10/util/ArrayRef.h>

#include "aten_csr/backend.h"

namespace aten_csr {

// A new pattern, and one int64 per entry that ties it to the patterns it was made from.
struct Derived {
  at::Tensor crow, col, link;
};

// An edge list as flat positions in the dense result, int32 or int64, beside its values.
struct FlatEdges {
  at::Tensor offsets, values;
  bool known_distinct = false;
};

// The contiguous memory of one sequence.
struct Bytes {
  const void* data;
  int64_t size;
};

namespace signature {

// One matrix; `rows` is a contiguous int64 list, negative ones counted from the end. Only the selected rows
// are read and checked. `link` is each new entry's old position. `nnz` is the result's if known, else -1.
using SelectRows = Derived(const Sparse& a, const at::Tensor& rows, int64_t nnz);

// Writes the rows of `parts` one below the other, into arrays of their index dtype. With `diagonal`, each
// part's columns follow those of the part before.
using JoinPatterns = void(c10::ArrayRef<Sparse> parts, bool diagonal, const at::Tensor& crow,
                          const at::Tensor& col);

// The union of two matrices of one shape and index dtype, or nothing if a row is unsorted or has duplicates.
// `link` is the new position of each entry of `a`, then of `b`.
using MergePatterns = std::optional<Derived>(const Sparse& a, const Sparse& b);

// For each run of equal `slots`, out[slot] = the reduction of values[order[i]] over the run, in that order.
// A run of one is copied bit for bit, and other rows of `out` are left alone. Without `order`, every run has
// length one. `slots` is int32 or int64 and `order` int64; all is contiguous, real and not empty.
using ReduceRuns = void(const at::Tensor& slots, const at::Tensor& order, const at::Tensor& values,
                        Reduce reduce, const at::Tensor& out);

// `index` is [E, shape.size()] with any strides. It and `values` are on the CPU or on `device`; the result is
// on `device`. An index on the CPU is checked there.
using FlattenEdges = FlatEdges(const at::Tensor& index, const at::Tensor& values, at::IntArrayRef shape,
                               c10::Device device);

// `padded` is contiguous and not empty, and `fill` is one element of its dtype on the CPU.
using Pad = void(c10::ArrayRef<Bytes> sequences, const at::Tensor& fill, const at::Tensor& padded);

// Copies between `values` [total, ...] and `padded` [B, length, ...], both contiguous: into `padded` if
// `fill` is defined, else out of it. `offsets` is contiguous, int32 or int64, and untrusted.
using CopyRagged = void(const at::Tensor& values, const at::Tensor& offsets, const at::Tensor& fill,
                        const at::Tensor& padded);

}  // namespace signature

namespace cpu {
signature::SelectRows select_rows;
signature::JoinPatterns join_patterns;
signature::MergePatterns merge_patterns;
signature::ReduceRuns reduce_runs;
signature::FlattenEdges flatten_edges;
signature::Pad pad;
signature::CopyRagged copy_ragged;

// Raises for the first of `rows` that a matrix of `count` rows lacks.
void check_selection(const at::Tensor& rows, int64_t count);

// Checks `index` and writes its flat positions into `offsets`. Returns true only if they are all distinct.
bool write_edge_offsets(const at::Tensor& index, at::IntArrayRef shape, const at::Tensor& offsets);
}  // namespace cpu

namespace cuda {
signature::SelectRows select_rows;
signature::JoinPatterns join_patterns;
signature::MergePatterns merge_patterns;
signature::ReduceRuns reduce_runs;
signature::FlattenEdges flatten_edges;
signature::Pad pad;
signature::CopyRagged copy_ragged;
}  // namespace cuda

}  // namespace aten_csr
