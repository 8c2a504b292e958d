// The CUDA back end.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device.h"

namespace quantd::cuda {

// The visible GPUs in CUDA's order. A GPU gets a context only when it is first used. The status
// is kNotFound, with the reason, if the host has no GPU or no driver.
absl::StatusOr<std::vector<std::unique_ptr<Device>>> FindGpus();

}  // namespace quantd::cuda
