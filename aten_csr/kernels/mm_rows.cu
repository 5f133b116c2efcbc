#include "aten_csr/kernels/mm_rows.cuh"

namespace aten_csr::kernels {
namespace {

// Reads every length, for a matrix in which a sample could miss a row that would hold up its block. Each
// block says whether its rows are uneven.
__global__ void __launch_bounds__(kMaxRowsThreads) judge_rows(const Csr a, const MmLaunch config) {
  __shared__ unsigned long long excess;  // Of outliers over what is allowed, wrapped around if negative.
  if (threadIdx.x == 0) excess = 0;
  bool has_hub = false;
  int64_t own = 0;
#pragma unroll 4
  for (int64_t row = grid_thread(); row < a.rows; row += grid_threads()) {
    const int64_t length = length_of(a, row);
    has_hub |= length > kMostSkew * config.mean_row;
    own += is_outlier(length, config) ? kRowsPerOutlier - 1 : -1;
  }
  has_hub = __syncthreads_or(has_hub);
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    own += __shfl_xor_sync(kAllLanes, own, distance);
  if (lane_id() == 0) atomicAdd(&excess, own);
  __syncthreads();
  if (threadIdx.x == 0) config.verdicts[blockIdx.x] = has_hub || static_cast<int64_t>(excess) > 0;
}

}  // namespace

void mm_rows(const Product& product, const MmLaunch& config, const Queue& queue) {
  if (config.verdicts != nullptr)
    judge_rows<<<kVerdicts, kMaxRowsThreads, 0, queue.stream>>>(product.a, config);
  dispatch_real_sums(product, config, [&](auto lanes) {
    launch_rows<typename decltype(lanes)::Type>(product, config, queue);
  });
}

}  // namespace aten_csr::kernels
