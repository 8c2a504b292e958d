// The parts that a cluster engine runs a job as.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/steps/step.h"

namespace quantd {

struct JobPart {
  int index = 0, count = 1;

  // From "I/N".
  static absl::StatusOr<JobPart> Parse(std::string_view text);

  // The indexes of its own files, largest first. Each file goes to the part that has least so far.
  // That depends on the plan alone, so every part comes to the same answer.
  std::vector<size_t> FilesOf(const std::vector<std::span<const Step>>& files) const;
};

}  // namespace quantd
