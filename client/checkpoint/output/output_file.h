// One safetensors file of a job, with its header and constants written, and its other tensors still
// to fill.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <unordered_map>

#include "absl/status/statusor.h"
#include "client/checkpoint/steps/plan.h"
#include "client/job.h"

namespace quantd {

class OutputFile {
 public:
  static absl::StatusOr<OutputFile> Create(const std::filesystem::path& path, const Plan& plan,
                                           std::span<const Step> steps);
  // In a file that is empty.
  static absl::StatusOr<OutputFile> Create(File file, const Plan& plan,
                                           std::span<const Step> steps);

  // The bytes that such a file starts with.
  static std::string HeaderOf(const Plan& plan, std::span<const Step> steps);

  const File& file() const { return file_; }
  InFile Find(const TensorEntry& tensor) const { return {&file_, offsets_.at(tensor.name)}; }

  // Each value must be one that the tensor's type holds.
  absl::Status WriteFloats(const TensorEntry& tensor, std::span<const float> values) const;
  // Gives each infinity in a wide tensor the largest finite value. Returns whether there was one.
  absl::StatusOr<bool> Saturate(const TensorEntry& tensor) const;

 private:
  File file_;
  std::unordered_map<std::string, int64_t> offsets_;
};

// The name of file number `index` of `count`, from zero.
std::string OutputName(size_t index, size_t count);

// What a folder holds besides its weights.
struct OtherFiles {
  OtherFiles(const Plan& plan, const Model& source);

  // Of the source's side files.
  std::vector<std::string> copies;
  // Names and contents, in the order to write them. No loader takes a folder before the last.
  std::vector<std::pair<std::string, std::string>> texts;
};

}  // namespace quantd
