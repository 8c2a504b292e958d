#pragma once

#include <atomic>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/device.h"

namespace quantd::cuda {

// A stream on the GPU `ordinal`, which is `device`. While `software` is set, its kernels use no
// conversion instruction.
absl::StatusOr<std::unique_ptr<Stream>> NewStream(Device& device, int ordinal,
                                                  const std::atomic<bool>& software);

}  // namespace quantd::cuda
