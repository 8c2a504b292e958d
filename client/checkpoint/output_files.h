// The safetensors files of a job, with their headers written and their tensors still to fill.
#pragma once

#include <filesystem>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/plan.h"
#include "client/job.h"

namespace quantd {

class OutputFiles {
 public:
  static absl::StatusOr<OutputFiles> Create(const Plan& plan, const std::filesystem::path& folder);

  const std::vector<File>& files() const { return files_; }
  int FileOf(const TensorEntry& tensor) const { return places_.at(tensor.name).first; }
  InFile Find(const TensorEntry& tensor) const;

  // Each value must be one that the tensor's type holds.
  absl::Status WriteFloats(const TensorEntry& tensor, std::span<const float> values) const;

  // Flushes the files. For a folder it then adds the side files, the index and, last, the config.
  absl::Status Complete(const Plan& plan, const Model& source) const;

 private:
  std::filesystem::path folder_;
  std::vector<File> files_;
  // The index of each tensor's file, and its offset.
  std::unordered_map<std::string, std::pair<int, int64_t>> places_;
};

}  // namespace quantd
