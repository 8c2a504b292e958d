#include "client/bench/results.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "client/bench/readings.h"
#include "client/bench/statistics.h"

namespace quantd::bench {
namespace {

// Zero unless it is a positive number.
double Positive(const Config& json, std::string_view name) {
  const Config& value = Member(json, name);
  return value.is_number() ? std::max(value.get<double>(), 0.0) : 0;
}

std::string NotesOf(const Config& row) {
  std::vector<std::string> notes;
  for (const Config& reason : Member(row, "throttle_reasons")) notes.push_back(Text(reason));
  if (Member(row, "cached") == true) notes.emplace_back("cached");
  if (Positive(row, "peak_ratio") > 1) notes.emplace_back("above peak");
  if (Positive(row, "other_processes") > 0) notes.emplace_back("GPU shared");
  return absl::StrJoin(notes, ", ");
}

Row RowOf(const Config& json, std::string key) {
  Row row{.json = json.dump(-1, ' ', false, Config::error_handler_t::replace),
          .kernel = Text(Member(json, "kernel")),
          .error = Text(Member(json, "error")),
          .notes = NotesOf(json),
          .rows = Count(Member(json, "M")),
          .columns = Count(Member(json, "K")),
          .seconds = Positive(json, "seconds"),
          .spread = Positive(json, "spread"),
          .bytes = Positive(json, "bytes"),
          .bytes_per_second = Positive(json, "bytes_per_second"),
          .peak_ratio = Positive(json, "peak_ratio"),
          .limit_ratio = Positive(json, "limit_ratio"),
          .mean_squared_error = Positive(json, "mean_squared_error")};
  row.json.shrink_to_fit();
  const auto hash_with = [&](std::initializer_list<const char*> names) {
    for (const char* name : names) absl::StrAppend(&key, " ", Member(json, name).dump());
    return std::hash<std::string>()(key);
  };
  // Older files lack these two members.
  if (Member(json, "hadamard") == true) key += " hadamard";
  if (const std::string op = Text(Member(json, "fused_op")); op != "none") key += op;
  row.family = hash_with({"operation", "format", "dtype", "scale_layout", "orientation",
                          "amax_given", "stochastic", "groups", "graph"});
  row.kind = hash_with({"M", "K", "cached"});

  std::vector<double> samples;
  for (const Config& value : Member(json, "samples")) {
    if (value.is_number() && value > 0) samples.push_back(value);
  }
  row.fast_seconds = row.seconds;
  row.noise = row.spread / 2;
  if (samples.empty()) return row;
  const double fast = Quantile(samples, 0.25), middle = Median(samples);
  row.fast_seconds *= fast / middle;
  row.noise = (Quantile(samples, 0.75) - fast) / middle;
  return row;
}

// Goes back in time, and notes what each run has said about which card and daemon.
class Later {
 public:
  void Mark(DeviceRun& device) const {
    const auto found = cards_.find(device.place.Card());
    if (found == cards_.end()) return;
    for (Row& row : device.rows) row.current = !found->second.contains(row.kind);
    if (found->second.contains(kEveryKind) || std::ranges::none_of(device.rows, &Row::current))
      device.Retire();
  }

  bool HasBeenTo(const std::string& host) const { return hosts_.contains(host); }

  bool Replaces(const Failure& failure) const {
    const Place& place = failure.place;
    if (!place.device.empty()) return cards_.contains(place.Card());
    return hosts_.contains(place.host) || addresses_.contains(place.address);
  }

  // With no rows, it says that the device gave none.
  void Note(const Place& place, const std::vector<Row>& rows = {}) {
    if (!place.host.empty()) hosts_.insert(place.host);
    if (!place.address.empty() && place.address != "private") addresses_.insert(place.address);
    if (place.device.empty()) return;
    auto& kinds = cards_[place.Card()];
    if (rows.empty()) kinds.insert(kEveryKind);
    for (const Row& row : rows) kinds.insert(row.kind);
  }

 private:
  static constexpr uint64_t kEveryKind = 0;

  std::unordered_map<std::string, std::unordered_set<uint64_t>> cards_;
  std::unordered_set<std::string> hosts_, addresses_;
};

void MarkCurrent(Results& results) {
  Later later;
  auto device = results.devices.rbegin();
  auto failure = results.failures.rbegin();
  for (auto run = results.runs.rbegin(); run != results.runs.rend(); ++run) {
    const auto first_device = device;
    const auto first_failure = failure;
    for (; device != results.devices.rend() && device->run == run->id; ++device)
      later.Mark(*device);
    for (; failure != results.failures.rend() && failure->run == run->id; ++failure)
      failure->current = !later.Replaces(*failure);
    std::erase_if(results.findings, [&](const Finding& one) {
      return one.run == run->id && later.HasBeenTo(one.place.host);
    });
    // A device that the interruption came before has said nothing.
    std::for_each(first_device, device, [&](const DeviceRun& one) {
      if (!one.unfinished || !one.rows.empty()) later.Note(one.place, one.rows);
    });
    std::for_each(first_failure, failure, [&](const Failure& one) { later.Note(one.place); });
  }
}

}  // namespace

std::string TimeText(absl::Time time) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", time, absl::UTCTimeZone());
}

absl::Time TimeOf(const std::string& text) {
  absl::Time time;
  return absl::ParseTime(absl::RFC3339_full, text, &time, nullptr) ? time : absl::InfinitePast();
}

Run Run::StartingNow() { return {UniqueSuffix(), TimeText(absl::Now())}; }

std::string Row::Shape() const { return absl::StrCat("(", rows, ", ", columns, ")"); }

std::string Place::Name() const {
  std::vector<std::string> words = {host, address == "private" && !host.empty() ? "" : address,
                                    device};
  std::erase(words, "");
  return absl::StrJoin(words, " ");
}

std::string Place::Card() const { return IsGpu() ? device : Name(); }

void DeviceRun::Add(Config row) {
  row.emplace("host", place.host);
  row.emplace("address", place.address);
  row.emplace("device", place.device);
  for (const char* name : {"model", "driver", "quantd_version"}) row.emplace(name, Field(name));
  row.emplace("run", run);
  row.emplace("time", nullptr);
  if (row["time"].is_string()) json["time"] = row["time"];
  busy |= Positive(row, "other_processes") > 0;
  if (!Member(json, "readings").is_object()) json["readings"] = Config::object();
  KeepWorstReadings(row, json["readings"]);
  rows.push_back(RowOf(row, Field("model")));
}

void DeviceRun::Retire() {
  current = false;
  for (Row& row : rows) row.current = false;
}

Results Results::Merge(std::vector<Results> parts) {
  Results merged;
  std::set<std::string> runs;
  std::set<std::tuple<bool, std::string, std::string>> seen;
  for (Results& part : parts) {
    for (Run& run : part.runs) {
      if (runs.insert(run.id).second) merged.runs.push_back(std::move(run));
    }
    for (DeviceRun& device : part.devices) {
      if (seen.emplace(true, device.run, device.place.Name()).second)
        merged.devices.push_back(std::move(device));
    }
    std::ranges::move(part.findings, std::back_inserter(merged.findings));
    for (Failure& failure : part.failures) {
      if (seen.emplace(false, failure.run, failure.place.Name()).second)
        merged.failures.push_back(std::move(failure));
    }
  }
  std::ranges::stable_sort(merged.runs, {}, [](const Run& run) { return TimeOf(run.started); });
  std::unordered_map<std::string, size_t> order;
  for (const Run& run : merged.runs) order.emplace(run.id, order.size());
  const auto by_run = [&](const auto& one) { return order.at(one.run); };
  std::ranges::stable_sort(merged.devices, {}, by_run);
  std::ranges::stable_sort(merged.failures, {}, by_run);
  MarkCurrent(merged);
  return merged;
}

bool Results::IsPartial() const {
  return (!runs.empty() && runs.back().partial) ||
         std::ranges::any_of(devices,
                             [](const auto& one) { return one.current && one.unfinished; });
}

}  // namespace quantd::bench
