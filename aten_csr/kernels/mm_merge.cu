#include "aten_csr/kernels/mm_merge.cuh"
#include "aten_csr/kernels/mm_vector.cuh"

namespace aten_csr::kernels {

void mm_merge(const Product& product, const MmLaunch& config, void* workspace, const Queue& queue) {
  const auto launch = [&](auto lanes) {
    using Lanes = typename decltype(lanes)::Type;
    if constexpr (Lanes::kColumns == 1) {
      launch_vector<typename Lanes::T>(product, config, workspace, queue);
    } else {
      if constexpr (std::is_same_v<typename Lanes::State, float>) {
        if (is_plain(product)) return launch_merge<Lanes, true>(product, config, workspace, queue);
      }
      launch_merge<Lanes, false>(product, config, workspace, queue);
    }
  };
  if (is_extreme(product.reduction)) {
    dispatch_real_floats(product.dtype, [&](auto tag) {
      launch(Tag<SpreadLanes<Maximising<typename decltype(tag)::Type>>>{});
    });
  } else if (is_real_float(product.dtype)) {
    dispatch_real_sums(product, config, launch);
  } else {
    dispatch_multipliable(
        product.dtype, [&](auto tag) { launch(Tag<SpreadLanes<Summing<typename decltype(tag)::Type>>>{}); });
  }
}

}  // namespace aten_csr::kernels
