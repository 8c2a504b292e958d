#include "client/bench/regressions.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_map>
#include <utility>

#include "client/bench/judge.h"
#include "client/bench/statistics.h"

namespace quantd::bench {
namespace {

// A fleet has many rows, and so many chances to be past this.
constexpr double kDeviations = 5;

// The baseline's rows of one kind. Slow runs join a history too, and must not become the norm, so
// those that had regressed count only where there are no others.
class Earlier {
 public:
  void Add(const Row& row, bool regressed) {
    if (regressed && !all_regressed_) return;
    if (!regressed && std::exchange(all_regressed_, false)) seconds_.clear(), spreads_.clear();
    seconds_.push_back(row.seconds);
    spreads_.push_back(row.spread);
  }

  // Must come between Add and the two below.
  void Reduce() { seconds_ = {Median(seconds_)}, spreads_ = {Median(spreads_)}; }
  double seconds() const { return seconds_[0]; }
  double spread() const { return spreads_[0]; }

 private:
  std::vector<double> seconds_, spreads_;
  bool all_regressed_ = true;
};

using EarlierByKind = std::unordered_map<uint64_t, Earlier>;

struct Change {
  DeviceRun* device;
  const Row* row;
  const Earlier* earlier;
  // The row's kind, and whether it is held to the device's own.
  std::pair<uint64_t, bool> group;

  double Speed() const { return earlier->seconds() / row->seconds; }
};

// From the logarithms of one kind's changes over the fleet. If half of it has regressed, they
// scatter widely, but the faster ones do not.
double ByChance(const std::vector<double>& speeds) {
  // These two quantiles of a normal distribution are about one deviation apart.
  const double of_faster = Quantile(speeds, 0.9) - Quantile(speeds, 0.6);
  return std::min(std::expm1(kDeviations * Deviation(speeds)),
                  std::max(std::expm1(kDeviations * of_faster), kSuspectLag));
}

}  // namespace

bool FindRegressions(const Results& baseline, Results& results) {
  EarlierByKind of_model;
  std::unordered_map<std::string, EarlierByKind> of_card;
  for (const DeviceRun& device : baseline.devices) {
    EarlierByKind& own = of_card[device.place.Card()];
    for (const Row& row : device.rows) {
      if (!device.IsSound(row)) continue;
      for (Earlier* earlier : {&of_model[row.kind], &own[row.kind]})
        earlier->Add(row, !device.regressions.empty());
    }
  }
  for (auto& [kind, earlier] : of_model) earlier.Reduce();
  for (auto& [card, kinds] : of_card) {
    for (auto& [kind, earlier] : kinds) earlier.Reduce();
  }

  bool measured = false;
  std::vector<Change> changes;
  std::map<std::pair<uint64_t, bool>, std::vector<double>> groups;
  for (DeviceRun& device : results.devices) {
    if (!device.current) continue;
    device.compared = false;
    device.regressions.clear();
    const EarlierByKind& own = of_card[device.place.Card()];
    for (const Row& row : device.rows) {
      if (!row.current || !device.IsSound(row)) continue;
      measured = true;
      if (!of_model.contains(row.kind)) continue;
      device.compared = true;
      const bool known = own.contains(row.kind);
      changes.push_back({&device, &row, &(known ? own : of_model).at(row.kind), {row.kind, known}});
      groups[changes.back().group].push_back(std::log(changes.back().Speed()));
    }
  }
  std::map<std::pair<uint64_t, bool>, double> scatters;
  for (const auto& [group, speeds] : groups) scatters[group] = ByChance(speeds);
  for (const Change& change : changes) {
    const Row& row = *change.row;
    const double noise =
        std::max({kLeastNoise, change.earlier->spread(), scatters[change.group], row.noise,
                  change.device->verdict == Verdict::kInconclusive ? change.device->noise : 0});
    // One stray sample does not make a regression, so most of them must be slower.
    if (row.fast_seconds <= change.earlier->seconds() * (1 + noise)) continue;
    change.device->regressions.push_back({{row.kernel, row.family, change.Speed()}, row.Shape()});
  }
  return !measured || !changes.empty();
}

}  // namespace quantd::bench
