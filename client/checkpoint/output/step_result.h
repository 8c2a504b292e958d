// What carrying out a step found, and how a finished file's receipt records that.
#pragma once

#include <optional>
#include <vector>

#include "base/json.h"
#include "client/job.h"

namespace quantd {

struct StepResult {
  CastError error;
  bool nonfinite = false;
  // A finite value is too large for its own type once it is dequantized.
  bool overflows = false;
};

Json ResultsAsJson(const std::vector<StepResult>& results);
// Absent if the JSON is not such a list.
std::optional<std::vector<StepResult>> ResultsFromJson(const Json& steps);

}  // namespace quantd
