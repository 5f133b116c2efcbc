#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "aten_csr/kernels/probe.h"

namespace aten_csr::kernels {
namespace {

// All kernels are compiled for the same architectures, so this one loads exactly if they do.
__global__ void empty_kernel() {}

}  // namespace

bool has_code_for_device() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, empty_kernel);
  if (error == cudaSuccess) return true;
  cudaGetLastError();  // Or the check after PyTorch's next launch would find it.
  switch (error) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
      return false;
    default:
      throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(error));
  }
}

}  // namespace aten_csr::kernels
