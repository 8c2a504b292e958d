// What needs attention after a sweep.
#pragma once

#include <string>
#include <vector>

#include "client/bench/results.h"
#include "client/bench/timeline.h"

namespace quantd::bench {

// Those that the verdicts, the failures and the regressions give, with `others`. The gravest last.
std::vector<Finding> ListFindings(const Results& results, const Timeline& timeline,
                                  std::vector<Finding> others);

// As "1 missing, 2 slow", the gravest first.
std::string CountFindings(const std::vector<Finding>& findings);

// One sentence on the whole sweep.
std::string Summary(const Results& results);

}  // namespace quantd::bench
