#include "client/bench/compare.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/status_macros.h"

namespace quantd::bench {
namespace {

// Healthy cards of one model differ by a percent or two, and so do one card's runs.
constexpr double kLeastNoise = 0.05;
// Four standard deviations, for a median absolute deviation.
constexpr double kDeviations = 4 * 1.4826;

using Measured = std::pair<const DeviceRun*, const Row*>;

// The sound rows of devices that had no other users, by model and kind.
std::map<std::string, std::vector<Measured>> References(const Results& results) {
  std::map<std::string, std::vector<Measured>> references;
  for (const DeviceRun& run : results.devices) {
    if (run.Busy()) continue;
    for (const Row& row : run.rows) {
      if (row.seconds > 0) references[run.Field("model") + row.key].emplace_back(&run, &row);
    }
  }
  return references;
}

// A row's speed over the median of `others`, and their samples' median spread.
struct Comparison {
  double speed, spread;
};

Comparison Compare(const Row& row, const std::vector<Measured>& others) {
  std::vector<double> seconds, spreads;
  for (const auto& [run, other] : others) {
    seconds.push_back(other->seconds);
    spreads.push_back(other->Number("spread"));
  }
  return {Quantile(seconds, 0.5) / row.seconds, Quantile(spreads, 0.5)};
}

// How far apart the logarithms of a model's speeds can be by chance. It takes a few to tell.
double Scatter(std::vector<double> logarithms) {
  if (logarithms.size() < 5) return 0;
  const double middle = Quantile(logarithms, 0.5);
  for (double& value : logarithms) value = std::abs(value - middle);
  return std::expm1(kDeviations * Quantile(logarithms, 0.5));
}

bool IsSlow(double speed, double noise) { return speed * (1 + noise) < 1; }

}  // namespace

void JudgeFleet(Results& results) {
  auto references = References(results);
  std::map<std::string, std::vector<double>> of_model;
  for (DeviceRun& run : results.devices) {
    // Large rows count most: slow memory hardly shows in a launch that is all latency.
    double weights = 0, logarithm = 0, spread = 0;
    for (const Row& row : run.rows) {
      std::vector<Measured> others = references[run.Field("model") + row.key];
      std::erase_if(others, [&](const Measured& other) { return other.first == &run; });
      if (row.seconds == 0 || others.empty()) continue;
      const Comparison comparison = Compare(row, others);
      const double weight = row.seconds * comparison.speed;
      weights += weight;
      logarithm += weight * std::log(comparison.speed);
      spread += weight * comparison.spread;
    }
    if (weights == 0) continue;
    run.relative_speed = std::exp(logarithm / weights);
    run.noise = spread / weights;
    if (!run.Busy()) of_model[run.Field("model")].push_back(logarithm / weights);
  }
  for (DeviceRun& run : results.devices) {
    run.noise = std::max({run.noise, kLeastNoise, Scatter(of_model[run.Field("model")])});
    if (std::ranges::none_of(run.rows, [](const Row& row) { return row.seconds > 0; })) {
      run.verdict = Verdict::kFailed;
    } else if (run.Busy()) {
      run.verdict = Verdict::kBusy;
    } else if (run.relative_speed) {
      run.verdict = IsSlow(*run.relative_speed, run.noise) ? Verdict::kSlow : Verdict::kOk;
    }
  }
}

absl::Status FindRegressions(const Results& baseline, Results& results) {
  const auto references = References(baseline);
  bool compared = false;
  for (const DeviceRun& run : results.devices) {
    // A GPU's id follows it from host to host.
    const auto is_own = [&](const Measured& before) {
      return run.Field("id").starts_with("GPU-") ? before.first->Field("id") == run.Field("id")
                                                 : before.first->Name() == run.Name();
    };
    for (const Row& row : run.rows) {
      const auto found = references.find(run.Field("model") + row.key);
      if (row.seconds == 0 || found == references.end() || run.Busy()) continue;
      compared = true;
      const auto own = std::ranges::find_if(found->second, is_own);
      const auto [speed, spread] =
          Compare(row, own == found->second.end() ? found->second : std::vector{*own});
      // One stray sample does not make a regression, so most of them must be slower.
      const std::vector<double> samples = row.Numbers("samples");
      const double faster = samples.empty() ? speed : speed * row.seconds / Quantile(samples, 0.25);
      if (IsSlow(faster, std::max(kLeastNoise, spread)))
        results.regressions.push_back({run.Name(), row.kernel, row.Shape(), speed});
    }
  }
  if (compared || results.devices.empty()) return absl::OkStatus();
  return Invalid(
      "the baseline has no row of the same kernel, shape and model as a device that was not busy");
}

}  // namespace quantd::bench
