// Lets Python ask whether the build has kernels for a GPU.
#include "aten_csr/backend/gpus.h"

#include <torch/library.h>

#ifdef ATEN_CSR_WITH_CUDA
TORCH_LIBRARY_FRAGMENT(aten_csr, m) {
  m.def("_missing_kernels(Device device) -> str",
        [](c10::Device device) { return aten_csr::cuda::missing_kernels(device.index()); });
  m.def("_set_rebuild_command(str command) -> ()", &aten_csr::cuda::set_rebuild_command);
}
#endif
