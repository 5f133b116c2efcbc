#include "aten_csr/kernels/densify.cuh"

namespace aten_csr::kernels {

void add(const Densify& job, const Tiling& tiling, void* workspace, const Queue& queue) {
  dispatch_addable(job.dtype, [&](auto tag) {
    densify<typename decltype(tag)::Type, /*kAdds=*/true>(job, tiling, workspace, queue);
  });
}

}  // namespace aten_csr::kernels
