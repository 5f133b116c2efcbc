// The operators' schemas. Those without a leading underscore are a promise to users.
//
// A sparse operand is `crow, col, values, size, csc, dense_dim`: `size` is the matrix's rows and columns,
// `csc` says that `crow` compresses its columns, and `values` is [..., nnz, *dense sizes]. The indices'
// leading dimensions are batch dimensions, and broadcast against those of `values`.
#include <torch/library.h>

TORCH_LIBRARY(aten_csr, m) {
  m.def(
      "to_dense(Tensor crow, Tensor col, Tensor values, SymInt[2] size, bool csc=False, int dense_dim=0, "
      "Tensor? rows=None, ScalarType? dtype=None) -> Tensor");
  m.def(
      "from_dense(Tensor x, bool csc=False, int dense_dim=0, ScalarType? index_dtype=None) "
      "-> (Tensor, Tensor, Tensor)");
  // beta * x + alpha * a, broadcast.
  m.def(
      "add(Tensor x, Tensor crow, Tensor col, Tensor values, SymInt[2] size, bool csc=False, "
      "int dense_dim=0, Scalar beta=1, Scalar alpha=1) -> Tensor");
  // a @ b, or b @ a with `dense_first`, under matmul's rules for vectors and batches.
  m.def(
      "mm(Tensor crow, Tensor col, Tensor values, SymInt[2] size, bool csc, Tensor b, "
      "bool dense_first=False, str backend=\"auto\") -> Tensor");
  // beta * c + alpha * mm(...), with `c` broadcast to the product's shape.
  m.def(
      "addmm(Tensor c, Tensor crow, Tensor col, Tensor values, SymInt[2] size, bool csc, Tensor b, "
      "bool dense_first=False, Scalar beta=1, Scalar alpha=1, str backend=\"auto\") -> Tensor");
  // The values [..., nnz] of x @ y at the stored positions.
  m.def("sampled_mm(Tensor crow, Tensor col, SymInt[2] size, bool csc, Tensor x, Tensor y) -> Tensor");
  // The transpose's crow and col, and each of its entries' old position.
  m.def("transpose(Tensor crow, Tensor col, SymInt[2] size) -> (Tensor, Tensor, Tensor)");

  // `out` is resized as ATen's out= is. It may be `x` or `c` itself.
  m.def(
      "_to_dense_out(Tensor crow, Tensor col, Tensor values, SymInt[2] size, bool csc, int dense_dim, "
      "Tensor? rows, ScalarType? dtype, Tensor(a!) out) -> ()");
  m.def(
      "_add_out(Tensor x, Tensor crow, Tensor col, Tensor values, SymInt[2] size, bool csc, int dense_dim, "
      "Scalar beta, Scalar alpha, Tensor(a!) out) -> ()");
  m.def(
      "_add_(Tensor(a!) x, Tensor crow, Tensor col, Tensor values, SymInt[2] size, bool csc, int dense_dim, "
      "Scalar alpha) -> ()");
  m.def(
      "_addmm_out(Tensor? c, Tensor crow, Tensor col, Tensor values, SymInt[2] size, bool csc, Tensor b, "
      "bool dense_first, Scalar beta, Scalar alpha, str backend, Tensor(a!) out) -> ()");
  // a @ b for CSR `a` under any reduction, and the winning entries: shaped as the result for amax and amin
  // with `keep_winners`, else empty.
  m.def(
      "_mm_reduce(Tensor crow, Tensor col, Tensor values, SymInt[2] size, Tensor b, str reduce, "
      "bool keep_winners) -> (Tensor, Tensor)");
  // The values [..., nnz, *dense sizes] of `x` at the stored positions: the adjoint of to_dense.
  m.def("_gather(Tensor crow, Tensor col, SymInt[2] size, bool csc, int dense_dim, Tensor x) -> Tensor");
}
