// The output's model card: a note of where it loads and how it was made, above the source's card.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "client/checkpoint/calibration/statistics.h"
#include "client/checkpoint/choose/chooser.h"
#include "client/checkpoint/steps/plan.h"

namespace quantd {

// Each is empty if a local source has no card, and no loader needs a warning. The plan has its
// steps and verdicts. `statistics` may be null.
absl::StatusOr<std::string> QuantizedCard(const Model& source, const Draft& draft,
                                          const Statistics* statistics, const Plan& plan);
absl::StatusOr<std::string> DequantizedCard(const Model& source, const Plan& plan);

}  // namespace quantd
