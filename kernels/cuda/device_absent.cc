// Takes the place of the CUDA back end under --config=cpu.
#include "kernels/cuda/device.h"

namespace quantd::cuda {

absl::StatusOr<std::vector<std::unique_ptr<Device>>> FindGpus() {
  return absl::NotFoundError("this build has no CUDA back end");
}

}  // namespace quantd::cuda
