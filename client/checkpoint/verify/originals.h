// Sets a quantized checkpoint beside the model that it was made from.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/steps/step.h"

namespace quantd {

// `steps` restore the checkpoint. Every original must be there, and one that is not quantized must
// be as it was. Returns a comparison for each of the others.
absl::StatusOr<std::vector<Step>> MatchOriginals(const std::vector<Step>& steps,
                                                 const Model& originals,
                                                 const std::function<absl::Status()>& go_on,
                                                 std::vector<std::string>& faults);

}  // namespace quantd
