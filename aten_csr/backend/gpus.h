// Which GPUs this build has kernels for. Only a build with CUDA defines these.
#pragma once

#include <c10/core/Device.h>

#include <string>

namespace aten_csr::cuda {

// Empty if the kernels run on `device`, and otherwise a message that says how to rebuild them. The first call
// for a device creates its CUDA context, so ask only about one that is in use.
const std::string& missing_kernels(c10::DeviceIndex device);

// The command that ends the message. Python knows it, and sets it on import.
void set_rebuild_command(std::string command);

}  // namespace aten_csr::cuda
