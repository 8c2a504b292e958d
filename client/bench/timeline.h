// Each card's runs, in order.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "client/bench/results.h"

namespace quantd::bench {

class Timeline {
 public:
  // Both must outlive this.
  Timeline(const Results& earlier, const Results& results);

  // The earliest first. Empty if no run has the card.
  const std::vector<const DeviceRun*>& Of(const Place& place) const;
  bool HasSeveralRuns() const { return several_; }

  // Over the median of its model today, so that a change to the whole fleet shows too. Of one
  // kernel if `family` is given. Nothing if it has no such row that is sound.
  std::optional<double> Speed(const DeviceRun& device, std::optional<uint64_t> family = {}) const;

 private:
  std::unordered_map<std::string, std::vector<const DeviceRun*>> cards_;
  std::unordered_map<uint64_t, double> seconds_;
  bool several_ = false;
};

}  // namespace quantd::bench
