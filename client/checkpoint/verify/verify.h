// Looks for the faults that let a quantized checkpoint load without complaint and give wrong
// weights.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/choose/target.h"
#include "client/checkpoint/steps/plan.h"

namespace quantd {

struct Findings {
  // A line each. Empty if the checkpoint is sound.
  std::vector<std::string> faults;
  // A step for each quantized weight, which is a comparison if there are originals. Its verdicts
  // take no account of `faults`.
  Plan weights;
};

// From the headers and the config alone, in the order of kLoaders.
absl::StatusOr<std::vector<Verdict>> VerdictsOf(const Model& model, const Audience& audience);

// Reads the headers, the config, every scale and FP8 code, and with `originals`, which may be null,
// the unquantized tensors. It asks `go_on` before each tensor.
absl::StatusOr<Findings> Verify(const Model& model, const Model* originals,
                                const Audience& audience,
                                const std::function<absl::Status()>& go_on);

}  // namespace quantd
