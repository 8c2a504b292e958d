#include "client/bench/timeline.h"

#include <algorithm>
#include <cmath>

#include "client/bench/statistics.h"

namespace quantd::bench {

Timeline::Timeline(const Results& earlier, const Results& results) {
  for (const Results* part : {&earlier, &results}) {
    std::unordered_map<uint64_t, std::vector<double>> kinds;
    for (const DeviceRun& device : part->devices) {
      std::vector<const DeviceRun*>& runs = cards_[device.place.Card()];
      // A run may be its own baseline.
      std::erase_if(runs, [&](const DeviceRun* other) { return other->run == device.run; });
      runs.push_back(&device);
      several_ |= runs.size() > 1;
      for (const Row& row : device.rows) {
        if (row.current && device.IsSound(row)) kinds[row.kind].push_back(row.seconds);
      }
    }
    for (const auto& [kind, seconds] : kinds) seconds_[kind] = Median(seconds);
  }
}

const std::vector<const DeviceRun*>& Timeline::Of(const Place& place) const {
  static const std::vector<const DeviceRun*> none;
  const auto found = cards_.find(place.Card());
  return found == cards_.end() ? none : found->second;
}

std::optional<double> Timeline::Speed(const DeviceRun& device,
                                      std::optional<uint64_t> family) const {
  double weights = 0, sum = 0;
  for (const Row& row : device.rows) {
    const auto found = seconds_.find(row.kind);
    if (found == seconds_.end() || !device.IsSound(row) ||
        row.family != family.value_or(row.family))
      continue;
    weights += found->second;
    sum += found->second * std::log(found->second / row.seconds);
  }
  const double speed = std::exp(sum / weights);
  return std::isfinite(speed) ? std::optional(speed) : std::nullopt;
}

}  // namespace quantd::bench
