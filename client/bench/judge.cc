#include "client/bench/judge.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_map>

#include "base/status_macros.h"

namespace quantd::bench {
namespace {

// Healthy cards of one model differ by a percent or two, and so do one card's runs.
constexpr double kLeastNoise = 0.05;
// Four standard deviations, for a median absolute deviation.
constexpr double kDeviations = 4 * 1.4826;

// The median of `sorted` without the values of `left_out`, which are among them and are not all.
double MedianWithout(const std::vector<double>& sorted, std::vector<double> left_out) {
  std::ranges::sort(left_out);
  const auto nth = [&](size_t place) {
    for (const double value : left_out) place += value <= sorted[place] ? 1 : 0;
    return sorted[place];
  };
  const size_t count = sorted.size() - left_out.size();
  return std::lerp(nth((count - 1) / 2), nth(count / 2), 0.5);
}

// A row's speed over the median of others, and their samples' median spread.
struct Comparison {
  double speed, spread;
};

// Sound rows of one model and kind.
struct Rows {
  std::vector<double> seconds, spreads;

  void Add(const Row& row) {
    seconds.push_back(row.seconds);
    spreads.push_back(row.Number("spread"));
  }

  // These must be sorted, and hold more than `left_out`.
  Comparison Compare(const Row& row, const Rows& left_out) const {
    return {MedianWithout(seconds, left_out.seconds) / row.seconds,
            MedianWithout(spreads, left_out.spreads)};
  }
};

using RowsByKind = std::unordered_map<std::string, Rows>;

std::string KindOf(const DeviceRun& run, const Row& row) { return run.Field("model") + row.key; }

// Nothing is added of a device that had other users.
void AddSoundRows(const DeviceRun& run, RowsByKind& kinds) {
  if (run.Busy()) return;
  for (const Row& row : run.rows) {
    if (row.seconds > 0) kinds[KindOf(run, row)].Add(row);
  }
}

RowsByKind References(const Results& results) {
  RowsByKind kinds;
  for (const DeviceRun& run : results.devices) AddSoundRows(run, kinds);
  for (auto& [kind, rows] : kinds) {
    std::ranges::sort(rows.seconds);
    std::ranges::sort(rows.spreads);
  }
  return kinds;
}

// A GPU's id follows it from host to host.
std::string IdentityOf(const DeviceRun& run) {
  return run.Field("id").starts_with("GPU-") ? run.Field("id") : run.Name();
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
    RowsByKind own;
    AddSoundRows(run, own);
    for (const Row& row : run.rows) {
      const std::string kind = KindOf(run, row);
      const Rows &all = references[kind], &left_out = own[kind];
      if (row.seconds == 0 || all.seconds.size() == left_out.seconds.size()) continue;
      const Comparison comparison = all.Compare(row, left_out);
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
  std::map<std::string, double> scatters;
  for (const auto& [model, logarithms] : of_model) scatters[model] = Scatter(logarithms);
  for (DeviceRun& run : results.devices) {
    run.noise = std::max({run.noise, kLeastNoise, scatters[run.Field("model")]});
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
  std::unordered_map<std::string, RowsByKind> of_device;
  for (const DeviceRun& run : baseline.devices) AddSoundRows(run, of_device[IdentityOf(run)]);
  bool compared = false;
  for (const DeviceRun& run : results.devices) {
    if (run.Busy()) continue;
    const RowsByKind& before = of_device[IdentityOf(run)];
    for (const Row& row : run.rows) {
      const auto found = references.find(KindOf(run, row));
      if (row.seconds == 0 || found == references.end()) continue;
      compared = true;
      const auto own = before.find(found->first);
      const auto [speed, spread] =
          own == before.end()
              ? found->second.Compare(row, {})
              : Comparison{own->second.seconds[0] / row.seconds, own->second.spreads[0]};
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
