// What to_dense and add share.
#pragma once

#include <ATen/cuda/CUDAContextLight.h>

#include "aten_csr/cuda/launch.h"
#include "aten_csr/kernels/densify.h"

namespace aten_csr::cuda {

inline kernels::Densify densify_job(const Sparse& a, const Dense& out) {
  kernels::Densify job;
  job.dtype = dtype_of(out.data);
  job.out = mutable_strided_of(out);
  job.out_rows = out.rows;
  job.a = csr_of(a);
  return job;
}

inline void run_densify(decltype(kernels::add) kernel, const kernels::Densify& job, const Launch& launch) {
  const cudaDeviceProp& device = *at::cuda::getDeviceProperties(launch.queue().device);
  const kernels::Tiling tiling =
      kernels::choose_tiling(job, {device.multiProcessorCount, device.maxThreadsPerMultiProcessor,
                                   static_cast<int>(device.sharedMemPerMultiprocessor),
                                   static_cast<int>(device.reservedSharedMemPerBlock)});
  const c10::DataPtr workspace = launch.workspace(kernels::densify_workspace_bytes(job, tiling));
  kernel(job, tiling, workspace.get(), launch.queue());
  launch.check();
}

}  // namespace aten_csr::cuda
