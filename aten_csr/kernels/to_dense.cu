#include "aten_csr/kernels/densify.cuh"

namespace aten_csr::kernels {

void to_dense(const Densify& job, const Tiling& tiling, void* workspace, const Queue& queue) {
  dispatch_all(job.dtype, [&](auto tag) {
    densify<typename decltype(tag)::Type, /*kAdds=*/false>(job, tiling, workspace, queue);
  });
}

}  // namespace aten_csr::kernels
