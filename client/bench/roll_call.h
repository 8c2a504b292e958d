// Finds the cards and the hosts that earlier runs had, and later ones lack.
#pragma once

#include <vector>

#include "client/bench/results.h"

namespace quantd::bench {

// Gives the findings of kinds kMissing and kUnswept. Earlier runs are those of `baseline`, and
// those of `results` itself, where a card that has gone since is then no longer current. A daemon
// that could not be reached gets the name that its host had.
//
// A card stays missing until a run has seen its host with as many cards as before. That run is the
// last to report it.
std::vector<Finding> CallRoll(const Results& baseline, Results& results);

}  // namespace quantd::bench
