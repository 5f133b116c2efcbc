#include "aten_csr/kernels/mm.h"

#include <array>
#include <atomic>

#include "aten_csr/backend/mm.h"
#include "aten_csr/backend/transpose.h"
#include "aten_csr/cuda/cusparse_mm.h"
#include "aten_csr/cuda/launch.h"
#include "aten_csr/cuda/product.h"
#include "aten_csr/kernels/copy.h"

namespace aten_csr::cuda {
namespace {

using kernels::MmKernel;

struct Strategy {
  const char* name;
  kernels::MmChoice choice;
};

const Strategy kAutomatic{"auto", {}};
const Strategy kStrategies[] = {
    {"merge", {MmKernel::Merge, false}},
    {"merge_spread", {MmKernel::Merge, true}},
    {"rows", {MmKernel::Rows, false}},
    {"rows_spread", {MmKernel::Rows, true}},
    {"rows_or_merge", {MmKernel::Rows, false, true}},
};
std::atomic<const Strategy*> forced_strategy{&kAutomatic};

// Less scratch memory than this is not worth a second pass over the entries.
constexpr int64_t kFreeBytes = 1 << 20;
constexpr int64_t kFreeRepackBytes = 32 << 20;  // Each further panel takes up to five launches.
// From about so many elements a row-major copy repays its launch: sooner in a CUDA graph, later in eager
// mode.
constexpr int64_t kLeastRepackedReads = 1 << 20, kLeastRepackedWrites = 3 << 18;
constexpr int64_t kMostPaddedBytes = int64_t{1} << 34;
constexpr int64_t kPanelStep = 32;

int64_t sparse_bytes(const kernels::Product& p) {
  const int64_t index_bytes = p.a.col.is_64_bit ? 8 : 4;
  return p.a.patterns() * ((p.a.rows + p.a.nnz) * index_bytes + p.a.nnz * kernels::element_bytes(p.dtype));
}

int64_t matrices_of_b(const kernels::Product& p) {
  return p.b.batch_stride == 0 ? 1 : p.a.batch;
}

int64_t bytes_per_column_of_b(const kernels::Product& p) {
  return matrices_of_b(p) * p.a.cols * kernels::element_bytes(p.dtype);
}

int64_t bytes_of_operands(const kernels::Product& p) {
  return sparse_bytes(p) + p.n * bytes_per_column_of_b(p);
}

// The product for `width` of the columns, from `first` on.
kernels::Product panel_of(kernels::Product p, int64_t first, int64_t width) {
  for (kernels::Strided* view : {&p.b, &p.c, &p.out}) {
    if (view->data == nullptr) continue;
    view->data = static_cast<char*>(view->data) + first * view->col_stride * kernels::element_bytes(p.dtype);
  }
  if (p.winners.data != nullptr) p.winners = p.winners + first;
  p.n = std::min(width, p.n - first);
  return p;
}

std::array<kernels::Product, 2> halves_of(const kernels::Product& p) {
  const int64_t half = kernels::round_up(p.n / 2, kPanelStep);
  return {panel_of(p, 0, half), panel_of(p, half, p.n)};
}

// The workspace grows with the columns, so a very wide product goes in panels.
void multiply(const kernels::Product& p, int64_t spare_bytes, const Launch& launch) {
  const kernels::MmChoice forced = forced_strategy.load()->choice;
  const kernels::MmLaunch first = kernels::configure_mm(p, launch.queue(), spare_bytes, forced);
  const kernels::MmLaunch last =
      first.device_chooses ? kernels::configure_merge_after_rows(p, forced, launch.queue()) : first;
  const int64_t bytes = kernels::mm_workspace(p, last).bytes;
  if (bytes > spare_bytes && p.n > kPanelStep) {
    for (const kernels::Product& half : halves_of(p)) multiply(half, spare_bytes, launch);
    return;
  }
  const c10::DataPtr workspace = launch.workspace(bytes);
  if (first.kernel == MmKernel::Rows) kernels::mm_rows(p, first, launch.queue());
  if (last.kernel == MmKernel::Merge) kernels::mm_merge(p, last, workspace.get(), launch.queue());
}

// Multiplies by a padded copy of `b` where that pays. Together with the workspace it stays within
// `budget` bytes, which may take panels.
void multiply_padded(kernels::Product p, int64_t budget, const Launch& launch) {
  const int bytes = kernels::element_bytes(p.dtype);
  const int64_t stride = kernels::choose_padded_stride(p, launch.queue(), forced_strategy.load()->choice);
  const int64_t copy_bytes = stride * bytes_per_column_of_b(p);
  const bool fits = copy_bytes <= std::min(budget / 8 * 7, kMostPaddedBytes);
  const bool is_worth_panels = copy_bytes > launch.queue().l2_bytes && p.a.nnz >= 16 * p.a.cols;
  if (!fits && is_worth_panels && p.n > 2 * kPanelStep) {
    for (const kernels::Product& half : halves_of(p)) multiply_padded(half, budget, launch);
    return;
  }
  c10::DataPtr copy;
  if (stride > 0 && fits) {
    copy = launch.workspace(copy_bytes);
    kernels::pad_rows(p.b, matrices_of_b(p), p.a.cols, p.n, stride, bytes, copy.get(), launch.queue());
    p.b = {copy.get(), matrices_of_b(p) == 1 ? 0 : p.a.cols * stride, stride};
    p.is_b_padded = true;
    budget -= copy_bytes;
  }
  multiply(p, std::max(kFreeBytes, budget / 2), launch);
}

// The kernels read and write a column-major matrix an element at a time, so it goes through a row-major copy
// where that pays. Panels bound the copies' memory.
struct Repacking {
  int64_t b_bytes = 0, out_bytes = 0;  // Of one column of each copy. 0 if there is no such copy.
  int64_t width = 0;                   // Of a panel. 0 if nothing is copied.
};

// The copies may take this much, and the product of a panel as much again.
int64_t repacking_budget(const kernels::Product& p) {
  return std::max(kFreeRepackBytes, bytes_of_operands(p) / 2);
}

int64_t panel_width(const kernels::Product& p, int64_t column_bytes) {
  const int64_t fitting = repacking_budget(p) / column_bytes;
  const int64_t step =
      fitting >= kPanelStep ? kPanelStep : kernels::kPackBytes / kernels::element_bytes(p.dtype);
  return fitting >= p.n ? p.n : fitting / step * step;
}

Repacking choose_repacking(const kernels::Product& p) {
  const int64_t rows = p.a.batch * p.a.rows;
  const int64_t spared_reads = (p.a.batch * p.a.nnz - matrices_of_b(p) * p.a.cols) * p.n;
  const bool repacks_b = p.b.col_stride > 1 && p.b.row_stride != 0 && spared_reads >= kLeastRepackedReads;
  const int64_t b_bytes = repacks_b ? bytes_per_column_of_b(p) : 0;
  if (p.out.col_stride > 1 && p.out.row_stride == 1 && rows * p.n >= kLeastRepackedWrites) {
    const int64_t out_bytes = rows * kernels::element_bytes(p.dtype),
                  width = panel_width(p, b_bytes + out_bytes);
    // Narrower panels leave too much of the transposing kernel idle.
    if (width >= kPanelStep / 2) return {b_bytes, out_bytes, width};
  }
  return {b_bytes, 0, repacks_b ? panel_width(p, b_bytes) : 0};
}

kernels::Strided transposed(kernels::Strided x) {
  std::swap(x.row_stride, x.col_stride);
  return x;
}

void multiply_repacked(const kernels::Product& p, const Repacking& copies, const Launch& launch) {
  const int bytes = kernels::element_bytes(p.dtype);
  const c10::DataPtr b = launch.workspace(copies.width * copies.b_bytes);
  const c10::DataPtr out = launch.workspace(copies.width * copies.out_bytes);
  for (int64_t first = 0; first < p.n; first += copies.width) {
    const kernels::Product given = panel_of(p, first, copies.width);
    kernels::Product panel = given;
    if (b) {
      panel.b = {b.get(), matrices_of_b(p) == 1 ? 0 : p.a.cols * panel.n, panel.n};
      kernels::repack(given.b, matrices_of_b(p), p.a.cols, panel.n, bytes, panel.b, launch.queue());
    }
    if (out) panel.out = {out.get(), p.a.rows * panel.n, panel.n};
    multiply_padded(panel, repacking_budget(p), launch);
    if (out)
      kernels::repack(transposed(panel.out), p.a.batch, panel.n, p.a.rows, bytes, transposed(given.out),
                      launch.queue());
  }
}

void multiply_untransposed(const Sparse& a, const Dense& b, const MmOptions& options, const Dense& out) {
  if (a.cols == 0 && a.nnz > 0) return check_indices(a);
  const Launch launch(out.data);
  if (options.backend == MmBackend::Cusparse && cusparse_mm(a, b, options, out, launch)) return;
  const kernels::Product product = product_of(a, b, options, out);
  const Repacking copies = choose_repacking(product);
  copies.width > 0 ? multiply_repacked(product, copies, launch)
                   : multiply_padded(product, bytes_of_operands(product), launch);
  launch.check();
}

}  // namespace

void mm(const Sparse& a, const Dense& b, const MmOptions& options, const Dense& out, Output) {
  if (out.numel() == 0) return check_indices(a);
  if (options.transposed) return multiply_untransposed(transpose_with_values(a), b, options, out);
  multiply_untransposed(a, b, options, out);
}

std::vector<std::string> mm_strategies() {
  std::vector<std::string> names;
  for (const Strategy& strategy : kStrategies) names.emplace_back(strategy.name);
  return names;
}

void force_mm_strategy(const std::string& name) {
  const Strategy* found = name == kAutomatic.name ? &kAutomatic : nullptr;
  for (const Strategy& strategy : kStrategies) {
    if (name == strategy.name) found = &strategy;
  }
  TORCH_CHECK_VALUE(found != nullptr, "there is no product strategy called '", name, "'");
  forced_strategy = found;
}

}  // namespace aten_csr::cuda
