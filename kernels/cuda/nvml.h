// What only NVIDIA's management library knows. It is loaded at run time, and is optional.
#pragma once

#include <string>

#include "kernels/device.h"

namespace quantd::cuda {

// Empty if the library is missing.
std::string DriverVersion();

// The UUID as nvidia-smi writes it: after "MIG-" for a MIG instance, and otherwise after "GPU-".
std::string DeviceId(const std::string& uuid, const std::string& model);

// Fills in all but the free bytes, as far as it can be known.
void ReadManagementState(const std::string& id, DeviceState& state);

}  // namespace quantd::cuda
