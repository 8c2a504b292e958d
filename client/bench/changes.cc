#include "client/bench/changes.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <utility>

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

using RowsByKind = std::map<uint64_t, std::map<std::string, const Row*>>;

// One kernel on one model.
struct Family {
  std::string model, name;
  std::optional<RowsByKind> before;
  // By the versions of the driver and of quantd.
  std::map<std::pair<std::string, std::string>, RowsByKind> after;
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
  const bool any_paired =
      std::ranges::any_of(sides[1], [&](const auto& one) { return sides[0].contains(one.first); });
  for (size_t side = 0; side < sides.size(); ++side) {
    for (const auto& [card, row] : sides[side]) {
      if (any_paired && !sides[1 - side].contains(card)) continue;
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

void Compare(const RowsByKind& before, const RowsByKind& after, Changes::Kernel& kernel) {
  bool faster = false, slower = false, noisy = false;
  double sum = 0;
  for (const auto& [kind, rows] : after) {
    if (!before.contains(kind)) continue;
    const Changes::Shape& shape = kernel.shapes.emplace_back(Compare({before.at(kind), rows}));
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
  std::map<std::string, std::string> left_out;
  for (const bool old : {true, false}) {
    for (const DeviceRun& device : (old ? before : after).devices) {
      const std::string card = device.place.Card(), model = device.Field("model");
      const std::pair versions(device.Field("driver"), device.Field("quantd_version"));
      for (const Row& row : device.rows) {
        if (!row.current) continue;
        Family& family = families.try_emplace(row.family, model, row.kernel).first->second;
        if (old && !family.before) family.before.emplace();
        RowsByKind& kinds = old ? *family.before : family.after[versions];
        if (!device.IsSound(row)) continue;
        kinds[row.kind][card] = &row;
        if (!old) left_out.erase(card);
        if (old && device.place.IsGpu()) left_out.try_emplace(card, device.place.Name());
      }
    }
  }
  Changes changes{Describe(before), Describe(after)};
  for (const auto& [card, name] : left_out) changes.left_out.push_back(name);
  std::ranges::sort(changes.left_out);
  for (const auto& [key, family] : families) {
    if (family.after.empty())
      changes.kernels.push_back(
          {.model = family.model, .name = family.name, .verdict = "only old"});
    for (const auto& [versions, kinds] : family.after) {
      Kernel& kernel = changes.kernels.emplace_back(
          Kernel{family.model, versions.first, versions.second, family.name});
      kernel.verdict = "only new";
      if (family.before) Compare(*family.before, kinds, kernel);
    }
  }
  std::ranges::sort(changes.kernels, {}, [](const Kernel& one) {
    return std::tie(one.model, one.driver, one.quantd_version, one.name);
  });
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
  for (std::string last; const Kernel& kernel : kernels) {
    std::string title = kernel.model;
    if (kernel.verdict != "only old")
      absl::StrAppend(&title, ", now with driver ", kernel.driver, " and quantd ",
                      kernel.quantd_version);
    if (std::exchange(last, title) != title) {
      absl::StrAppendFormat(&text, "\n%s\n%-*s %-12s %7s   %-15s %9s %9s %7s %6s %6s\n",
                            Printable(title), width, "Kernel", "Verdict", "Change", "Most changed",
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
  if (!left_out.empty()) {
    absl::StrAppend(&text, "\nDevices with no new figures, as they are gone, failed or busy: ",
                    left_out.size(), ", the first of them ", Printable(left_out[0]), "\n");
  }
  return absl::StrCat(text, "\nKernels: ",
                      absl::StrJoin(counts, ", ",
                                    [](std::string* out, const auto& count) {
                                      absl::StrAppend(out, count.second, " ", count.first);
                                    }),
                      ".\n");
}

std::string Changes::AsJson() const {
  Config json = {{"version", kVersionOfJson},
                 {"old", before},
                 {"new", after},
                 {"left_out", left_out},
                 {"kernels", Config::array()}};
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
                               {"driver", kernel.driver},
                               {"quantd_version", kernel.quantd_version},
                               {"kernel", kernel.name},
                               {"verdict", kernel.verdict},
                               {"relative_speed", shapes.empty() ? Config() : Config(kernel.speed)},
                               {"shapes", shapes}});
  }
  return Dump(json);
}

}  // namespace quantd::bench
