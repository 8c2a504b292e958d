// Gathers the steps of many casts into as few launches as their order allows.
#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cast.h"
#include "kernels/device.h"

namespace quantd {

class LaunchList {
 public:
  // Adds a cast, and the amax pass before it if it needs one. Every step of a stage ends before
  // any step of a later stage begins.
  void Add(const Cast& cast, const PerPart<Plane>& planes, TaskResult* result, int stage = 0);
  void Add(const Kernel& kernel, const Task& task, int64_t bytes, int stage);

  // Adds the steps that compare a cast's row-wise codes with its values, from `stage` on. They need
  // `scratch` for the window as F32, and leave the sums in `result`.
  void AddErrorMeasurement(const Cast& cast, const PerPart<Plane>& planes, uint8_t* scratch,
                           TaskResult* result, int stage);

  std::span<const Launch> launches() const { return launches_; }

  absl::Status Enqueue(Stream& stream) const;

 private:
  void Insert(int order, const Kernel& kernel, const Task& task, int64_t bytes);

  // Both are sorted by order.
  std::vector<int> orders_;
  std::vector<Launch> launches_;
};

}  // namespace quantd
