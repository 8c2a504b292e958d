// Checks a device's bytes against a second implementation.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cast.h"
#include "kernels/device.h"

namespace quantd {

// A GPU is compared with the CPU back end's vector code, and a CPU device with the scalar code.
// Not thread-safe.
class CrossCheck {
 public:
  static absl::StatusOr<CrossCheck> Create(Device& device);

  // Compares every output byte of a cast of a whole tensor that the device has finished. `planes`
  // and `result` are in its memory. A difference is a kInternal status that says where.
  absl::Status Compare(const Cast& cast, const PerPart<Plane>& planes, TaskResult* result);

  // Runs every form of every kernel that a request can reach, on a small input with ties, zeros,
  // NaN and infinity, and compares. This also loads the kernels, so that no request waits for that.
  absl::Status CompareEveryKernel();
  // The same for those that take statistics, which that leaves out.
  absl::Status CompareCalibratedKernels(DType dtype);

 private:
  struct Probe;

  explicit CrossCheck(Device& device) : device_(&device) {}

  absl::Status CompareWindow(const Cast& cast, const PerPart<Plane>& planes, TaskResult& expected);
  absl::Status RunAndCompare(const Cast& cast, const Probe& probe, uint8_t* memory);
  absl::Status CompareCasts(Format format, DType dtype, const Probe& probe, uint8_t* memory);
  absl::Status CompareFusedCasts(Format format, DType dtype, const Probe& probe, uint8_t* memory);
  absl::Status CompareEveryFusedKernel(DType dtype, uint8_t* memory);
  absl::Status CompareErrorSums(const Kernel& kernel, int tasks, uint8_t* memory);

  Device* device_;
  std::unique_ptr<Device> reference_;
  std::unique_ptr<Stream> stream_, reference_stream_;
  Memory found_, expected_;
};

}  // namespace quantd
