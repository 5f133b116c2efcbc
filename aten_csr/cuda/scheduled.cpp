#include "aten_csr/kernels/scheduled.h"

#include "aten_csr/backend/sampled_mm.h"
#include "aten_csr/backend/scheduled.h"
#include "aten_csr/cuda/launch.h"
#include "aten_csr/cuda/product.h"
#include "aten_csr/kernels/copy.h"

namespace aten_csr::cuda {
namespace {

// Narrower rows leave most threads of the kernels idle.
constexpr int64_t kLeastRowBytes = 48;
// Shorter rows, on average, gain too little to pay for idle threads and partial lines at an odd width.
constexpr int64_t kShortRow = 40;

int64_t padded_cols(const Dense& x) {
  return kernels::round_up(x.cols, kernels::kPackBytes / x.data.element_size());
}

// Whether the kernels take `a`, and gather the rows of `x`.
bool can_schedule(const Sparse& a, const at::Tensor& schedule, const Dense& x) {
  const at::ScalarType dtype = x.data.scalar_type();
  const int64_t bytes = x.data.element_size();
  return (dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16) && a.batch == 1 &&
         a.rows > 0 && a.cols > 0 && a.nnz > 0 && std::max(a.nnz, schedule.size(0)) < 1 << 30 &&
         x.row_stride != 0 && x.cols * bytes >= kLeastRowBytes && x.cols < 1 << 20 &&
         x.rows * std::max(x.row_stride, padded_cols(x)) * bytes / kernels::kPackBytes <= INT32_MAX;
}

// `x`, or a copy with rows of whole packs, padded with zeros. That costs little beside gathering it.
Dense with_packed_rows(const Dense& x, const Launch& launch) {
  if (kernels::has_packed_rows(strided_of(x), x.cols, x.data.element_size())) return x;
  const int64_t cols = padded_cols(x);
  if (cols == x.cols && x.col_stride > 1) return repack(x, launch);
  const at::Tensor copy = launch.empty({1, x.rows, cols, 1}, x.data.scalar_type());
  kernels::pad_rows(strided_of(x), 1, x.rows, x.cols, cols, x.data.element_size(), copy.data_ptr(),
                    launch.queue());
  return Dense::contiguous(copy, 1, x.rows, cols);
}

kernels::Schedule schedule_of(const at::Tensor& schedule, const Sparse& a) {
  const int pieces = (schedule.size(0) - a.rows) / 2, items = a.rows + pieces;
  const auto* first = static_cast<const kernels::WorkItem*>(schedule.const_data_ptr());
  return {first, reinterpret_cast<const kernels::RowPiece*>(first + items), items, pieces};
}

}  // namespace

void scheduled_mm(const Sparse& a, const at::Tensor& schedule, const Dense& b, const MmOptions& options,
                  const Dense& out, Output output) {
  // Out of order, rows would write a column-major output an element at a time.
  if (options.backend == MmBackend::Cusparse || out.col_stride != 1 || !can_schedule(a, schedule, b) ||
      (a.nnz < kShortRow * a.rows && out.cols % kernels::kWarp != 0)) {
    return mm(a, b, options, out, output);
  }
  const Launch launch(out.data);
  const Dense packed = with_packed_rows(b, launch);
  const kernels::Product product = product_of(a, packed, options, out);
  const kernels::Schedule work = schedule_of(schedule, a);
  const c10::DataPtr sums = launch.workspace(work.piece_count * packed.cols * sizeof(float));
  kernels::scheduled_mm(product, work, static_cast<float*>(sums.get()), launch.queue());
  launch.check();
}

void scheduled_sampled_mm(const Sparse& a, const at::Tensor& schedule, const Dense& x, const Dense& y,
                          const at::Tensor& out) {
  if (!can_schedule(a, schedule, y.transposed())) return sampled_mm(a, x, y, 1, 0, out);
  const Launch launch(out);
  const Dense left = with_packed_rows(x, launch), right = with_packed_rows(y.transposed(), launch);
  kernels::scheduled_sampled_mm({dtype_of(out),
                                 csr_of(a),
                                 strided_of(left),
                                 strided_of(right),
                                 left.cols,
                                 {},
                                 {},
                                 out.mutable_data_ptr()},
                                schedule_of(schedule, a), launch.queue());
  launch.check();
}

}  // namespace aten_csr::cuda
