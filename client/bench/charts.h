// The web page's charts, as inline SVG. Each is empty if it has nothing to show.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "client/bench/results.h"
#include "client/bench/timeline.h"

namespace quantd::bench {

// The current devices of one model.
using Devices = std::vector<const DeviceRun*>;

std::string BandwidthChart(const Devices& devices);
std::string SpreadChart(Devices devices);
// A line for each card. That of a card with a slow kernel is that kernel's.
std::string HistoryChart(const Devices& devices, const Timeline& timeline);
// One card's line, as high as a row of a table.
std::string Sparkline(const Place& place, const Timeline& timeline,
                      const std::vector<KernelSpeed>& slow_kernels);

}  // namespace quantd::bench
