#include "client/bench/regressions.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_map>

#include "client/bench/judge.h"
#include "client/bench/statistics.h"

namespace quantd::bench {
namespace {

// A fleet has many rows, and so many chances to be past this.
constexpr double kDeviations = 5;

struct Earlier {
  std::vector<double> seconds, spreads;

  // Leaves one value in each.
  void Reduce(double share) {
    seconds = {Quantile(seconds, share)};
    spreads = {Median(spreads)};
  }
};

using EarlierByKind = std::unordered_map<uint64_t, Earlier>;

struct Change {
  DeviceRun* device;
  const Row* row;
  const Earlier* earlier;
  // The row's kind, and whether it is held to the device's own.
  std::pair<uint64_t, bool> group;

  double Speed() const { return earlier->seconds[0] / row->seconds; }
};

}  // namespace

bool FindRegressions(const Results& baseline, Results& results) {
  EarlierByKind of_model;
  std::unordered_map<std::string, EarlierByKind> of_card;
  for (const DeviceRun& device : baseline.devices) {
    EarlierByKind& own = of_card[device.place.Card()];
    for (const Row& row : device.rows) {
      if (!device.IsSound(row)) continue;
      for (Earlier* earlier : {&of_model[row.kind], &own[row.kind]}) {
        earlier->seconds.push_back(row.seconds);
        earlier->spreads.push_back(row.spread);
      }
    }
  }
  for (auto& [kind, earlier] : of_model) earlier.Reduce(0.5);
  // A card's slow runs join its history, and must not soon become what it is held to.
  for (auto& [card, kinds] : of_card) {
    for (auto& [kind, earlier] : kinds) earlier.Reduce(earlier.seconds.size() < 5 ? 0 : 0.25);
  }

  bool measured = false;
  std::vector<Change> changes;
  std::map<std::pair<uint64_t, bool>, std::vector<double>> groups;
  for (DeviceRun& device : results.devices) {
    const EarlierByKind& own = of_card[device.place.Card()];
    for (const Row& row : device.rows) {
      if (!device.current || !device.IsSound(row)) continue;
      measured = true;
      if (!of_model.contains(row.kind)) continue;
      device.compared = true;
      const bool known = own.contains(row.kind);
      changes.push_back({&device, &row, &(known ? own : of_model).at(row.kind), {row.kind, known}});
      groups[changes.back().group].push_back(std::log(changes.back().Speed()));
    }
  }
  std::map<std::pair<uint64_t, bool>, double> scatters;
  for (const auto& [group, speeds] : groups)
    scatters[group] = std::min(std::expm1(kDeviations * Deviation(speeds)), kSuspectLag);
  for (const Change& change : changes) {
    const Row& row = *change.row;
    const double noise =
        std::max({kLeastNoise, change.earlier->spreads[0], scatters[change.group], row.noise,
                  change.device->verdict == Verdict::kInconclusive ? change.device->noise : 0});
    // One stray sample does not make a regression, so most of them must be slower.
    if (row.fast_seconds <= change.earlier->seconds[0] * (1 + noise)) continue;
    change.device->regressed = true;
    results.regressions.push_back(
        {change.device->place, {row.kernel, row.family, change.Speed()}, row.Shape()});
  }
  return !measured || !changes.empty();
}

}  // namespace quantd::bench
