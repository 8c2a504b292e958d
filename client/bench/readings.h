// What NVML saw of a card while its rows ran.
#pragma once

#include <string>

#include "base/json.h"

namespace quantd::bench {

// Takes a row's JSON into its card's `readings`, which keep the worst of each.
void KeepWorstReadings(const Config& row, Config& readings);

// As "SM 1410 of 1980 MHz, throttled: power_cap, ...". Empty if there are none.
std::string DescribeReadings(const Config& readings);

// Those that are wrong whatever the card's speed. Empty if none is.
std::string DescribeHarm(const Config& readings);

}  // namespace quantd::bench
