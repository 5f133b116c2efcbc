#include "aten_csr/kernels/mm_rows.cuh"

namespace aten_csr::kernels {

void mm_rows(const Product& product, const MmLaunch& config, const Queue& queue) {
  dispatch_real_sums(product, config, [&](auto lanes) {
    launch_rows<typename decltype(lanes)::Type>(product, config, queue);
  });
}

}  // namespace aten_csr::kernels
