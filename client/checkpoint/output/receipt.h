// What a workspace records of each finished file.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/json.h"
#include "client/job.h"

namespace quantd {

// What a step found.
struct StepResult {
  CastError error;
  bool nonfinite = false;
  // A finite value is too large for its own type once it is dequantized.
  bool overflows = false;
};

Json ResultsAsJson(const std::vector<StepResult>& results);
// Throws Json::exception.
std::vector<StepResult> ResultsFromJson(const Json& steps);

// A file's size and time, which tell whether it has been changed or replaced.
std::string Stamp(const std::filesystem::path& path);

struct Receipt {
  std::filesystem::path file;
  // Of that file's steps. Empty in version 1, which had only a hash of the whole plan.
  std::string fingerprint;
  std::vector<StepResult> results;

  // Nothing, unless `file` is as it was when the receipt at `path` was written.
  static std::optional<Receipt> Read(const std::filesystem::path& path,
                                     const std::filesystem::path& file);
  absl::Status Write(const std::filesystem::path& path) const;
};

}  // namespace quantd
