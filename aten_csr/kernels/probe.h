#pragma once

namespace aten_csr::kernels {

// Whether this library holds code that the current device and its driver can run.
bool has_code_for_device();

}  // namespace aten_csr::kernels
