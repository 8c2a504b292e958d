#include "client/bench/stored.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/hash.h"
#include "base/status_macros.h"
#include "base/version.h"

namespace quantd::bench {
namespace {

constexpr int kVersionOfJson = 2;
constexpr int64_t kMaxFileBytes = int64_t{2} << 30;

Config TextOrNull(const std::string& text) { return text.empty() ? Config() : Config(text); }
Config NumberOrNull(std::optional<double> number) { return number ? Config(*number) : Config(); }

Place PlaceOf(const Config& json, std::string_view id_key) {
  return {Text(Member(json, "host")), Text(Member(json, "address")), Text(Member(json, id_key))};
}

DeviceRun DeviceOf(const Config& json, std::string run) {
  DeviceRun device{.place = PlaceOf(json, "id"),
                   .run = std::move(run),
                   .json = json,
                   .unfinished = Member(json, "unfinished") == true,
                   .compared = Member(json, "compared") == true};
  const auto* name = std::ranges::find(kVerdictNames, Text(Member(json, "verdict")));
  if (name != kVerdictNames.end())
    device.verdict = static_cast<Verdict>(name - kVerdictNames.begin());
  if (Member(json, "relative_speed").is_number()) device.relative_speed = json["relative_speed"];
  if (Member(json, "noise").is_number()) device.noise = json["noise"];
  return device;
}

absl::StatusOr<Results> Parse(std::string_view text) {
  QD_ASSIGN_OR_RETURN(Config json, ParseConfig(text));
  const int64_t version = Count(Member(json, "version"));
  if (version > kVersionOfJson) return Invalid("a newer quantctl wrote it, in version ", version);
  if (version < 1 || !Member(json, "devices").is_array() || !Member(json, "rows").is_array())
    return Invalid("it is not what `quantctl bench --json` prints");
  Results results;
  if (version == 1) results.runs.push_back({Digest(text).substr(0, 16)});
  std::set<std::string> listed;
  for (const Config& run : version == 1 ? Config() : Member(json, "runs")) {
    const Run& added = results.runs.emplace_back(
        Text(Member(run, "id")), Text(Member(run, "started")), Member(run, "partial") == true,
        Member(run, "whole_hosts") != false);
    if (!added.started.empty() && TimeOf(added.started) == absl::InfinitePast())
      return Invalid("a run's start is not a time in RFC 3339");
    listed.insert(added.id);
  }
  const auto run_of = [&](const Config& one) -> absl::StatusOr<std::string> {
    if (version == 1) return results.runs[0].id;
    if (listed.contains(Text(Member(one, "run")))) return Text(Member(one, "run"));
    return Invalid("something in it is of a run that it does not list");
  };
  std::unordered_map<std::string, size_t> places;
  for (const Config& device : json["devices"]) {
    if (!device.is_object()) return Invalid("a device is not an object");
    QD_ASSIGN_OR_RETURN(const std::string run, run_of(device));
    places.emplace(run + PlaceOf(device, "id").Name(), results.devices.size());
    results.devices.push_back(DeviceOf(device, run));
  }
  for (Config& row : json["rows"]) {
    QD_ASSIGN_OR_RETURN(const std::string run, run_of(row));
    const auto place = places.find(run + PlaceOf(row, "device").Name());
    if (place == places.end() || !row.is_object())
      return Invalid("a row is of a device that it does not list");
    results.devices[place->second].Add(std::move(row));
  }
  for (const Config& failure : Member(json, "failures")) {
    QD_ASSIGN_OR_RETURN(const std::string run, run_of(failure));
    results.failures.push_back({PlaceOf(failure, "device"), run, Text(Member(failure, "error"))});
  }
  for (const Config& one : Member(json, "regressions")) {
    QD_ASSIGN_OR_RETURN(const std::string run, run_of(one));
    const auto place = places.find(run + Text(Member(one, "device")));
    if (place == places.end() || !Member(one, "relative_speed").is_number()) continue;
    DeviceRun& device = results.devices[place->second];
    const auto row = std::ranges::find(device.rows, Text(Member(one, "kernel")), &Row::kernel);
    if (row != device.rows.end())
      device.regressions.push_back(
          {{row->kernel, row->family, one["relative_speed"]}, Text(Member(one, "shape"))});
  }
  for (const Config& one : Member(json, "findings")) {
    for (const Finding::Kind kind : {Finding::kMissing, Finding::kUnswept}) {
      if (Text(Member(one, "kind")) != Finding::kNames[kind] || results.runs.empty()) continue;
      results.findings.push_back({.kind = kind,
                                  .place = PlaceOf(one, "device"),
                                  .model = Text(Member(one, "model")),
                                  .reason = Text(Member(one, "reason")),
                                  .readings = Member(one, "readings"),
                                  .run = results.runs.back().id});
    }
  }
  std::vector<Results> alone;
  alone.push_back(std::move(results));
  return Results::Merge(std::move(alone));
}

Config JsonOf(const DeviceRun& device) {
  Config json = device.json;
  json.update({{"host", device.place.host},
               {"address", device.place.address},
               {"run", device.run},
               {"time", TextOrNull(device.Field("time"))},
               {"current", device.current},
               {"unfinished", device.unfinished},
               {"verdict", NameOf(device.verdict)},
               {"relative_speed", NumberOrNull(device.relative_speed)},
               {"noise", device.noise},
               {"compared", device.compared}});
  return json;
}

Config JsonOf(const Finding& finding) {
  Config kernels = Config::array();
  for (const KernelSpeed& one : finding.kernels)
    kernels.push_back({{"kernel", one.kernel}, {"relative_speed", one.relative_speed}});
  return {{"kind", finding.KindName()},
          {"host", finding.place.host},
          {"address", finding.place.address},
          {"device", finding.place.device},
          {"model", finding.model},
          {"reason", finding.reason},
          {"since", TextOrNull(finding.since)},
          {"relative_speed", NumberOrNull(finding.relative_speed)},
          {"kernels", kernels},
          {"regressed", finding.regressed},
          {"readings", finding.readings.is_object() ? finding.readings : Config::object()}};
}

}  // namespace

absl::StatusOr<Results> ReadResults(const std::filesystem::path& path) {
  QD_ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxFileBytes));
  return About(path.native(), Parse(text));
}

std::string AsJson(const Results& results) {
  Config json = {
      {"version", kVersionOfJson}, {"quantd_version", kVersion}, {"partial", results.IsPartial()}};
  for (const char* list : {"findings", "runs", "devices", "failures", "regressions", "rows"})
    json[list] = Config::array();
  for (const Finding& finding : results.findings) json["findings"].push_back(JsonOf(finding));
  for (const Run& run : results.runs) {
    json["runs"].push_back({{"id", run.id},
                            {"started", TextOrNull(run.started)},
                            {"partial", run.partial},
                            {"whole_hosts", run.whole_hosts}});
  }
  for (const DeviceRun& device : results.devices) json["devices"].push_back(JsonOf(device));
  for (const Failure& failure : results.failures) {
    json["failures"].push_back({{"host", failure.place.host},
                                {"address", failure.place.address},
                                {"device", failure.place.device},
                                {"error", failure.error},
                                {"run", failure.run},
                                {"current", failure.current}});
  }
  for (const DeviceRun& device : results.devices) {
    for (const Regression& one : device.regressions) {
      json["regressions"].push_back({{"device", device.place.Name()},
                                     {"kernel", one.row.kernel},
                                     {"shape", one.shape},
                                     {"relative_speed", one.row.relative_speed},
                                     {"run", device.run}});
    }
  }
  // The rows are text already, a line for each, and go in the last list.
  std::string text = Dump(json);
  text.resize(text.rfind(']'));
  std::string_view gap = "\n    ";
  for (const DeviceRun& device : results.devices) {
    for (const Row& row : device.rows)
      absl::StrAppend(&text, std::exchange(gap, ",\n    "), row.json);
  }
  text += "\n  ]\n}\n";
  return text;
}

}  // namespace quantd::bench
