// Tells real differences in speed from noise.
#pragma once

#include "absl/status/status.h"
#include "client/bench/results.h"

namespace quantd::bench {

// Gives each device its verdict, against the others of its model.
void JudgeFleet(Results& results);

// Sets `results.regressions`. A device is held to its own rows in the baseline, or if it has none
// there, to the median of its model. A baseline with nothing to compare is an error.
absl::Status FindRegressions(const Results& baseline, Results& results);

}  // namespace quantd::bench
