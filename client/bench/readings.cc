#include "client/bench/readings.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace quantd::bench {

void KeepWorstReadings(const Config& row, Config& readings) {
  for (const auto& [name, value] : Member(row, "readings").items()) {
    if (Count(value) < 0) continue;
    const bool high_is_bad = name.ends_with("_errors") || name.ends_with("_celsius");
    Config& kept = readings[name];
    if (kept.is_null() || (value > kept) == high_is_bad) kept = value;
  }
  for (const Config& reason : Member(row, "throttle_reasons")) {
    Config& kept = readings["throttle_reasons"];
    if (!kept.is_array()) kept = Config::array();
    if (std::count(kept.begin(), kept.end(), reason) == 0) kept.push_back(reason);
  }
}

std::string DescribeReadings(const Config& readings) {
  std::vector<std::string> parts, reasons;
  for (const Config& reason : Member(readings, "throttle_reasons")) reasons.push_back(Text(reason));
  if (!reasons.empty()) parts.push_back("throttled by " + absl::StrJoin(reasons, " and "));
  // The most is named only where the card falls short of it.
  const auto add = [&](const char* label, const char* name, const char* most, const char* unit) {
    const int64_t value = Count(Member(readings, name)), top = Count(Member(readings, most));
    if (value >= 0)
      parts.push_back(
          absl::StrCat(label, value, top > value ? absl::StrCat(" of ", top) : "", unit));
  };
  add("SM ", "sm_clock_mhz", "max_sm_clock_mhz", " MHz");
  add("memory ", "memory_clock_mhz", "max_memory_clock_mhz", " MHz");
  add("limit ", "power_limit_watts", "default_power_limit_watts", " W");
  add("", "temperature_celsius", "", " C");
  add("", "link_width", "max_link_width", " lanes");
  const int64_t corrected = Count(Member(readings, "corrected_ecc_errors")),
                uncorrected = Count(Member(readings, "uncorrected_ecc_errors"));
  if (corrected == 0 && uncorrected == 0) parts.emplace_back("no ECC errors");
  if (corrected > 0) parts.push_back(absl::StrCat(corrected, " corrected ECC errors"));
  if (uncorrected > 0) parts.push_back(absl::StrCat(uncorrected, " uncorrected ECC errors"));
  return absl::StrJoin(parts, ", ");
}

std::string DescribeHarm(const Config& readings) {
  std::vector<std::string> parts;
  if (Count(Member(readings, "uncorrected_ecc_errors")) > 0)
    parts.emplace_back("its memory has had errors that ECC could not correct");
  const int64_t width = Count(Member(readings, "link_width"));
  if (width > 0 && width < Count(Member(readings, "max_link_width")))
    parts.emplace_back("its PCIe link has lost lanes");
  return absl::StrJoin(parts, ", and ");
}

}  // namespace quantd::bench
