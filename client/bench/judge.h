// Tells a slow card from noise, by the others of its model. docs/sweeps.md gives the method.
#pragma once

#include "client/bench/results.h"

namespace quantd::bench {

// Healthy cards of one model differ by a percent or two, and so do one card's runs.
inline constexpr double kLeastNoise = 0.05;
// A card that takes this much longer is never passed, however far apart the others are.
inline constexpr double kSuspectLag = 0.08;
// A card whose own samples are noisier than this could be 10% slow and not show it.
inline constexpr double kMostOwnNoise = 0.10;

// Gives each current device its verdict.
void JudgeFleet(Results& results);

}  // namespace quantd::bench
