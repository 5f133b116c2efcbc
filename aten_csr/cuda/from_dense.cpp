#include "aten_csr/kernels/from_dense.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/ScopeExit.h>

#include "aten_csr/backend/from_dense.h"
#include "aten_csr/backend/gather.h"
#include "aten_csr/cuda/launch.h"

namespace aten_csr::cuda {
namespace {

Dense as_contiguous(const Dense& x, const Launch& launch) {
  if (x.is_contiguous()) return x;
  if (x.inner == 1 && x.row_stride == 1 && (x.batch == 1 || x.batch_stride != 0)) return repack(x, launch);
  return Dense::contiguous(x.as_tensor().contiguous(), x.batch, x.rows, x.cols, x.inner);
}

// The entries of each matrix. This is the one sync.
int64_t read_count(const kernels::DenseScan& scan, const int64_t* totals, const Launch& launch) {
  c10::cuda::stream_synchronize(launch.queue().stream);
  for (int64_t m = 1; m < scan.batch; ++m) {
    TORCH_CHECK(totals[m] - totals[m - 1] == totals[0],
                "Expect the same number of specified elements per batch, but matrix 0 has ", totals[0],
                " and matrix ", m, " has ", totals[m] - totals[m - 1]);
  }
  return totals[0];
}

}  // namespace

ThreeTensors from_dense(const Dense& strided, at::ScalarType index_dtype, bool batched, bool hybrid) {
  const Launch launch(strided.data);
  const auto allocate = [&](int64_t count, at::ScalarType dtype, bool has_inner) {
    const int64_t sizes[] = {strided.batch, count, strided.inner};
    return launch.empty(at::IntArrayRef(sizes + !batched, sizes + 2 + has_inner), dtype);
  };
  const at::ScalarType dtype = strided.data.scalar_type();
  const auto allocate_crow = [&] { return allocate(strided.rows + 1, index_dtype, false); };
  if (strided.numel() == 0)
    return {allocate_crow().zero_(), allocate(0, index_dtype, false), allocate(0, dtype, hybrid)};

  const Dense x = as_contiguous(strided, launch);
  kernels::DenseScan scan{dtype_of(x.data), x.data.const_data_ptr(), x.batch, x.rows, x.cols};
  const int64_t positions = x.batch * x.rows * x.cols;
  const c10::DataPtr marks = launch.workspace(x.inner > 1 ? positions : 0);
  if (x.inner > 1) {
    kernels::mark_nonzero_runs(scan.dtype, scan.x, positions, x.inner, static_cast<uint8_t*>(marks.get()),
                               launch.queue());
    scan.dtype = kernels::Dtype::Bool;
    scan.x = marks.get();
  }
  const c10::DataPtr workspace = launch.workspace(kernels::scan_workspace_bytes(scan));
  // The kernel writes the counts straight to the host, which spares a copy.
  const c10::DataPtr pinned =
      at::detail::getCUDAHooks().getPinnedMemoryAllocator()->allocate(scan.batch * sizeof(int64_t));
  auto* totals = static_cast<int64_t*>(pinned.get());
  kernels::count_nonzeros(scan, workspace.get(), totals, launch.queue());
  // Even after an exception, `pinned` must not be reused before the kernel has written it.
  auto wait_for_kernel = c10::make_scope_exit([&] { cudaStreamSynchronize(launch.queue().stream); });
  launch.check();
  at::Tensor crow = allocate_crow();
  const int64_t nnz = read_count(scan, totals, launch);
  wait_for_kernel.release();

  TORCH_CHECK(index_dtype == at::kLong || std::max(nnz, x.cols - 1) <= INT32_MAX,
              "int32 indices cannot hold ", nnz, " entries in ", x.cols,
              " columns; use index_dtype=torch.int64");
  at::Tensor col = allocate(nnz, index_dtype, false), values = allocate(nnz, dtype, hybrid);
  kernels::fetch_nonzeros(scan, workspace.get(), nnz, mutable_index_array(crow), mutable_index_array(col),
                          x.inner > 1 ? nullptr : values.mutable_data_ptr(), launch.queue());
  launch.check();
  if (x.inner > 1)
    gather({crow, col, {}, x.batch, x.rows, x.cols, nnz, x.inner, x.rows + 1, nnz, 0}, x, values);
  return {std::move(crow), std::move(col), std::move(values)};
}

}  // namespace aten_csr::cuda
