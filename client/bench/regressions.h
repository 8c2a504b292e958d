// Finds the rows that are slower than they were.
#pragma once

#include "client/bench/results.h"

namespace quantd::bench {

// Once the devices have their verdicts, sets each current one's `compared` and `regressions`. It is
// held to its own rows in the baseline, or if it has none there, to the median of its model.
//
// False if rows were measured on a device that was not busy, and the baseline has none like them.
bool FindRegressions(const Results& baseline, Results& results);

}  // namespace quantd::bench
