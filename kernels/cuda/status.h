// The one place where CUDA's error codes become statuses.
#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

#include "absl/status/status.h"

namespace quantd::cuda {

// `what` names the step, as in "allocating device memory". See device.h for the codes.
absl::Status ToStatus(cudaError_t error, std::string_view what);

}  // namespace quantd::cuda
