#include "client/bench/changes.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "client/bench/judge.h"
#include "client/bench/statistics.h"

namespace quantd::bench {
namespace {

constexpr int kVersionOfJson = 1;
// No number of cards shows a smaller change, since all of them share a day's drift.
constexpr double kLeastChange = 0.02;
// Three standard errors of a median, in standard deviations of one value.
constexpr double kDeviations = 3 * 1.2533;

// One kind's sound rows in each sweep, by card.
using Sides = std::array<std::map<std::string, const Row*>, 2>;

struct Family {
  std::string model, name;
  std::array<bool, 2> present{};
  std::map<uint64_t, Sides> kinds;
};

Config Describe(const Results& results) {
  std::set<std::string> times, drivers, versions, cards;
  for (const DeviceRun& device : results.devices) {
    if (!device.current) continue;
    if (!device.Field("time").empty()) times.insert(device.Field("time"));
    drivers.insert(device.Field("driver"));
    versions.insert(device.Field("quantd_version"));
    cards.insert(device.place.Card());
  }
  return {{"time", times.empty() ? Config() : Config(*times.rbegin())},
          {"devices", cards.size()},
          {"drivers", drivers},
          {"quantd_versions", versions}};
}

// Neither side is empty.
Changes::Shape Compare(const Sides& sides) {
  std::array<std::vector<double>, 2> seconds, noises;
  for (size_t side = 0; side < sides.size(); ++side) {
    for (const auto& [card, row] : sides[side]) {
      seconds[side].push_back(std::log(row->seconds));
      noises[side].push_back(row->noise);
    }
  }
  // A card against itself is rid of the differences between cards.
  std::vector<double> paired;
  for (const auto& [card, row] : sides[1]) {
    if (sides[0].contains(card))
      paired.push_back(std::log(sides[0].at(card)->seconds / row->seconds));
  }
  const Row& any = *sides[1].begin()->second;
  const double before = Median(seconds[0]), after = Median(seconds[1]);
  const double root =
      std::sqrt(paired.empty() ? std::min(seconds[0].size(), seconds[1].size()) : paired.size());
  const double deviation =
      paired.empty() ? std::hypot(Deviation(seconds[0]), Deviation(seconds[1])) : Deviation(paired);
  const double of_one =
      std::max({kLeastNoise, kDeviations * deviation, Median(noises[0]), Median(noises[1])});
  return {any.rows,
          any.columns,
          paired.size(),
          any.bytes / std::exp(before),
          any.bytes / std::exp(after),
          std::exp(paired.empty() ? before - after : Median(paired)),
          std::max(kLeastChange, of_one / root)};
}

Changes::Kernel Compare(const Family& family) {
  Changes::Kernel kernel{family.model, family.name};
  bool faster = false, slower = false, noisy = false;
  double sum = 0;
  for (const auto& [kind, sides] : family.kinds) {
    if (sides[0].empty() || sides[1].empty()) continue;
    const Changes::Shape& shape = kernel.shapes.emplace_back(Compare(sides));
    sum += std::log(shape.speed);
    faster |= shape.speed > 1 + shape.noise;
    slower |= shape.speed * (1 + shape.noise) < 1;
    noisy |= shape.noise > kMostOwnNoise;
  }
  std::ranges::sort(kernel.shapes, {},
                    [](const auto& one) { return std::pair(one.rows, one.columns); });
  if (!kernel.shapes.empty())
    kernel.speed = std::exp(sum / static_cast<double>(kernel.shapes.size()));
  kernel.verdict = noisy || kernel.shapes.empty() ? "inconclusive" : "same";
  if (faster) kernel.verdict = "faster";
  if (slower) kernel.verdict = faster ? "mixed" : "slower";
  if (!family.present[0]) kernel.verdict = "only new";
  if (!family.present[1]) kernel.verdict = "only old";
  return kernel;
}

std::string SideLine(std::string_view label, const Config& side) {
  const auto list = [&](const char* name) {
    return absl::StrJoin(side[name].get<std::vector<std::string>>(), ", ");
  };
  return Printable(absl::StrCat(label, side["time"].is_null() ? "no time" : Text(side["time"]),
                                "; devices ", Count(side["devices"]), "; driver ", list("drivers"),
                                "; quantd ", list("quantd_versions"))) +
         "\n";
}

}  // namespace

absl::StatusOr<Changes> Changes::Between(const Results& before, const Results& after) {
  std::map<uint64_t, Family> families;
  for (size_t side = 0; const Results* results : {&before, &after}) {
    for (const DeviceRun& device : results->devices) {
      if (!device.current) continue;
      const std::string card = device.place.Card(), model = device.Field("model");
      for (const Row& row : device.rows) {
        Family& family = families.try_emplace(row.family, model, row.kernel).first->second;
        family.present[side] = true;
        if (device.IsSound(row)) family.kinds[row.kind][side][card] = &row;
      }
    }
    ++side;
  }
  Changes changes{Describe(before), Describe(after)};
  for (const auto& [key, family] : families) changes.kernels.push_back(Compare(family));
  std::ranges::sort(changes.kernels, {},
                    [](const Kernel& one) { return std::tie(one.model, one.name, one.verdict); });
  if (std::ranges::any_of(changes.kernels, [](const Kernel& one) { return !one.shapes.empty(); }))
    return changes;
  return Invalid(
      "the two have no row of the same kernel, shape and model on devices that were not busy");
}

std::string Changes::AsTable() const {
  std::string text = SideLine("Old: ", before) + SideLine("New: ", after);
  int width = 8;
  for (const Kernel& kernel : kernels)
    width = std::max(width, static_cast<int>(kernel.name.size()));
  std::map<std::string, int> counts;
  for (const std::string* model = nullptr; const Kernel& kernel : kernels) {
    if (model == nullptr || *model != kernel.model) {
      model = &kernel.model;
      absl::StrAppendFormat(&text, "\n%s\n%-*s %-12s %7s   %-15s %9s %9s %7s %6s %6s\n",
                            Printable(*model), width, "Kernel", "Verdict", "Change", "Most changed",
                            "Old GB/s", "New GB/s", "Change", "Noise", "Cards");
    }
    ++counts[kernel.verdict];
    absl::StrAppendFormat(&text, "%-*s ", width, Printable(kernel.name));
    if (kernel.shapes.empty()) {
      absl::StrAppend(&text, kernel.verdict, "\n");
      continue;
    }
    const Shape& most = *std::ranges::max_element(kernel.shapes, {}, [](const Shape& one) {
      return std::abs(std::log(one.speed)) / one.noise;
    });
    absl::StrAppendFormat(&text, "%-12s %+6.1f%%   %-15s %9.1f %9.1f %+6.1f%% %5.1f%% %6d\n",
                          kernel.verdict, 100 * (kernel.speed - 1),
                          absl::StrCat("(", most.rows, ", ", most.columns, ")"),
                          most.old_bytes_per_second / 1e9, most.new_bytes_per_second / 1e9,
                          100 * (most.speed - 1), 100 * most.noise, most.cards);
  }
  return absl::StrCat(text, "\nKernels: ",
                      absl::StrJoin(counts, ", ",
                                    [](std::string* out, const auto& count) {
                                      absl::StrAppend(out, count.second, " ", count.first);
                                    }),
                      ".\n");
}

std::string Changes::AsJson() const {
  Config json = {
      {"version", kVersionOfJson}, {"old", before}, {"new", after}, {"kernels", Config::array()}};
  for (const Kernel& kernel : kernels) {
    Config shapes = Config::array();
    for (const Shape& shape : kernel.shapes) {
      shapes.push_back({{"M", shape.rows},
                        {"K", shape.columns},
                        {"cards", shape.cards},
                        {"old_bytes_per_second", shape.old_bytes_per_second},
                        {"new_bytes_per_second", shape.new_bytes_per_second},
                        {"relative_speed", shape.speed},
                        {"noise", shape.noise}});
    }
    json["kernels"].push_back({{"model", kernel.model},
                               {"kernel", kernel.name},
                               {"verdict", kernel.verdict},
                               {"relative_speed", shapes.empty() ? Config() : Config(kernel.speed)},
                               {"shapes", shapes}});
  }
  return Dump(json);
}

}  // namespace quantd::bench
