// What only NVIDIA's management library knows. It is loaded at run time, and is optional.
#pragma once

#include <string>

#include "kernels/device.h"

namespace quantd::cuda {

// Empty if the library is missing.
std::string DriverVersion();

// Fills in the throttle reasons and the count of other processes, as far as they can be known.
void ReadManagementState(const std::string& uuid, DeviceState& state);

}  // namespace quantd::cuda
