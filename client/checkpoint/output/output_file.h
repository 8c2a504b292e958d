// One safetensors file of a job, with its header and constants written, and its other tensors still
// to fill.
#pragma once

#include <span>
#include <string>
#include <unordered_map>

#include "absl/status/statusor.h"
#include "client/checkpoint/steps/plan.h"
#include "client/job.h"

namespace quantd {

class OutputFile {
 public:
  // In a file that is empty, and that outlives it.
  static absl::StatusOr<OutputFile> Create(const File& file, const Plan& plan,
                                           std::span<const Step> steps);

  InFile Find(const TensorEntry& tensor) const { return {file_, offsets_.at(tensor.name)}; }

  // Each value must be one that the tensor's type holds.
  absl::Status WriteFloats(const TensorEntry& tensor, std::span<const float> values) const;
  // Of a wide tensor that has been written.
  absl::StatusOr<bool> HasInfinity(const TensorEntry& tensor) const;

 private:
  const File* file_ = nullptr;
  std::unordered_map<std::string, int64_t> offsets_;
};

}  // namespace quantd
