#include "aten_csr/kernels/mm_rows.cuh"

namespace aten_csr::kernels {

void mm_rows(const Product& product, const MmPlan& plan, const Queue& queue) {
  dispatch_real_sums(product, plan,
                     [&](auto lanes) { launch_rows<typename decltype(lanes)::Type>(product, plan, queue); });
}

}  // namespace aten_csr::kernels
