#include "aten_csr/backend/gpus.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/CallOnce.h>

#include <limits>

#include "aten_csr/kernels/probe.h"

namespace aten_csr::cuda {
namespace {

struct Answer {
  c10::once_flag asked;
  std::string message;
};

Answer answers[std::numeric_limits<c10::DeviceIndex>::max() + 1];
std::string rebuild_command;

std::string ask(c10::DeviceIndex device) {
  const c10::cuda::CUDAGuard guard(device);
  if (kernels::has_code_for_device()) return {};
  const cudaDeviceProp& gpu = *at::cuda::getDeviceProperties(device);
  return c10::str("torch_csr was built for other GPUs than the ", gpu.name, " (sm_", gpu.major, gpu.minor,
                  "). To build it for this machine's, run:\n    ", rebuild_command);
}

}  // namespace

const std::string& missing_kernels(c10::DeviceIndex device) {
  if (device < 0) device = c10::cuda::current_device();
  Answer& answer = answers[device];
  c10::call_once(answer.asked, [&] { answer.message = ask(device); });
  return answer.message;
}

void set_rebuild_command(std::string command) {
  rebuild_command = std::move(command);
}

}  // namespace aten_csr::cuda
