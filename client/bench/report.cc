#include "client/bench/report.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace quantd::bench {
namespace {

constexpr int kJsonVersion = 1;

template <class Repeated>
auto ToVector(const Repeated& field) {
  return std::vector(field.begin(), field.end());
}

double Quantile(std::vector<double> samples, double share) {
  std::ranges::sort(samples);
  const double place = share * static_cast<double>(samples.size() - 1);
  const auto below = static_cast<size_t>(place);
  return std::lerp(samples[below], samples[std::min(below + 1, samples.size() - 1)],
                   place - static_cast<double>(below));
}

// "ORIENTATION_BOTH" as "both", and the unspecified value as `otherwise`.
std::string Word(std::string_view name, std::string_view otherwise = "") {
  return name.ends_with("UNSPECIFIED") ? std::string(otherwise)
                                       : absl::AsciiStrToLower(name.substr(name.rfind('_') + 1));
}

std::string ShapeOf(const Case& spec) {
  return absl::StrCat("(", spec.message.rows(), ", ", spec.message.columns(), ")");
}

}  // namespace

Config DeviceJson(const v1::Device& device) {
  return {{"id", device.id()},
          {"model", device.model()},
          {"driver", device.driver()},
          {"is_gpu", device.is_gpu()},
          {"compute_capability", device.compute_capability()},
          {"memory_bytes", device.memory_bytes()},
          {"cache_bytes", device.cache_bytes()},
          {"peak_bytes_per_second", device.peak_bytes_per_second()},
          {"measured_bytes_per_second", device.measured_bytes_per_second()},
          {"software_conversions", device.software_conversions()}};
}

Report::Report(const v1::GetInfoResponse& daemon, v1::Device device, const std::vector<Case>& cases)
    : host_(daemon.host()), version_(daemon.version()), device_(std::move(device)) {
  for (const Case& spec : cases)
    name_width_ = std::max(name_width_, static_cast<int>(spec.name.size()));
}

std::string Report::TableHeader() const {
  return absl::StrFormat("%s%s (%s), peak %.0f GB/s\n%-*s %-15s %9s %10s %8s %13s %6s %7s\n",
                         device_.is_gpu() ? "" : "CPU back end: ", device_.model(),
                         device_.driver(), device_.peak_bytes_per_second() / 1e9, name_width_,
                         "OpName", "Problem Shape", "Sim", "Us", "GB/s", "Mem BW Util %", "Limit",
                         "Spread");
}

std::string Report::Add(const Case& spec, const v1::BenchmarkResponse& response) {
  Row& row = rows_.emplace_back(spec, response);
  const std::string start = absl::StrFormat("%-*s %-15s ", name_width_, spec.name, ShapeOf(spec));
  if (response.seconds().empty() || response.traffic_seconds().empty())
    return absl::StrCat(start, "failed: ", response.error().message(), "\n");
  const std::vector<double> samples = ToVector(response.seconds());
  row.seconds = Quantile(samples, 0.5);
  row.traffic_seconds = Quantile(ToVector(response.traffic_seconds()), 0.5);
  row.spread = (Quantile(samples, 0.9) - Quantile(samples, 0.1)) / row.seconds;
  row.gigabytes_per_second = static_cast<double>(response.bytes()) / row.seconds / 1e9;
  row.percent_of_peak = 1e11 * row.gigabytes_per_second / device_.peak_bytes_per_second();
  row.cached = response.footprint_bytes() < 3 * device_.cache_bytes();

  std::vector<std::string> notes = ToVector(response.throttle_reasons());
  if (row.cached) notes.emplace_back("cached");
  if (row.percent_of_peak > 100) notes.emplace_back("above peak");
  if (response.other_processes() > 0) notes.emplace_back("GPU shared");
  return absl::StrFormat("%s%9.3g %10.2f %8.1f %13.1f %6.3f %6.1f%%%s%s\n", start,
                         response.mean_squared_error(), row.seconds * 1e6, row.gigabytes_per_second,
                         row.percent_of_peak, row.traffic_seconds / row.seconds, 100 * row.spread,
                         notes.empty() ? "" : "  ", absl::StrJoin(notes, ", "));
}

std::string Report::AsCsv() const {
  std::vector<std::string> names, shapes;
  std::map<std::pair<std::string, std::string>, std::string> cells;
  for (const Row& row : rows_) {
    const std::string shape =
        absl::StrCat(row.spec.message.rows(), ",", row.spec.message.columns());
    if (std::ranges::count(names, row.spec.name) == 0) names.push_back(row.spec.name);
    if (std::ranges::count(shapes, shape) == 0) shapes.push_back(shape);
    if (row.seconds > 0)
      cells[{shape, row.spec.name}] =
          absl::StrCat(",", row.response.mean_squared_error(), ",", row.seconds * 1e6, ",",
                       row.gigabytes_per_second, ",", row.percent_of_peak);
  }
  std::string text = "M,K";
  for (const std::string& name : names)
    absl::StrAppend(&text, ",", name, "_sim,", name, "_us,", name, "_gb/s,", name,
                    "_memory_bw_util");
  for (const std::string& shape : shapes) {
    absl::StrAppend(&text, "\n", shape);
    for (const std::string& name : names)
      text += cells.try_emplace({shape, name}, ",,,,").first->second;
  }
  return text + "\n";
}

Config Report::RowJson(const Row& row) const {
  const v1::BenchmarkCase& spec = row.spec.message;
  const v1::BenchmarkResponse& response = row.response;
  Config json = {{"kernel", row.spec.name},
                 {"operation", Word(v1::Operation_Name(spec.operation()))},
                 {"format", spec.format()},
                 {"dtype", Word(v1::DataType_Name(spec.dtype()))},
                 {"scale_layout", Word(v1::ScaleLayout_Name(spec.scale_layout()), "plain")},
                 {"orientation", Word(v1::Orientation_Name(spec.orientation()), "rowwise")},
                 {"amax_given", spec.amax_given()},
                 {"stochastic", spec.stochastic()},
                 {"M", spec.rows()},
                 {"K", spec.columns()},
                 {"groups", spec.groups()},
                 {"host", host_},
                 {"device", device_.id()},
                 {"model", device_.model()},
                 {"driver", device_.driver()}};
  if (row.seconds == 0) {
    json["error"] = response.error().message();
    return json;
  }
  json.update({{"seconds", row.seconds},
               {"traffic_seconds", row.traffic_seconds},
               {"limit_ratio", row.traffic_seconds / row.seconds},
               {"spread", row.spread},
               {"bytes", response.bytes()},
               {"bytes_per_second", row.gigabytes_per_second * 1e9},
               {"peak_ratio", row.percent_of_peak / 100},
               {"mean_squared_error", response.mean_squared_error()},
               {"samples", ToVector(response.seconds())},
               {"launches_per_sample", response.launches_per_sample()},
               {"footprint_bytes", response.footprint_bytes()},
               {"cached", row.cached},
               {"throttle_reasons", ToVector(response.throttle_reasons())},
               {"other_processes", response.other_processes()}});
  return json;
}

std::string Report::AsJson() const {
  Config json = {{"version", kJsonVersion},
                 {"quantd_version", version_},
                 {"devices", Config::array({DeviceJson(device_)})},
                 {"rows", Config::array()}};
  for (const Row& row : rows_) json["rows"].push_back(RowJson(row));
  return Dump(json);
}

std::string Report::AsTrace() const {
  Config events = Config::array(
      {{{"ph", "M"}, {"name", "process_name"}, {"pid", 0}, {"args", {{"name", device_.model()}}}}});
  double now = 0;
  for (const Row& row : rows_) {
    const int launches = row.response.launches_per_sample();
    const auto add = [&](const std::string& name, const char* category, double seconds) {
      events.push_back({{"ph", "X"},
                        {"name", name},
                        {"cat", category},
                        {"pid", 0},
                        {"tid", 0},
                        {"ts", now},
                        {"dur", seconds * launches * 1e6},
                        {"args",
                         {{"launches", launches},
                          {"us_per_launch", seconds * 1e6},
                          {"bytes", row.response.bytes()}}}});
      now += seconds * launches * 1e6;
    };
    for (int i = 0; i < std::min(row.response.seconds_size(), row.response.traffic_seconds_size());
         ++i) {
      add(row.spec.name + " " + ShapeOf(row.spec), "cast", row.response.seconds(i));
      add("traffic only " + ShapeOf(row.spec), "traffic", row.response.traffic_seconds(i));
    }
  }
  return Dump(Config{{"traceEvents", events}});
}

}  // namespace quantd::bench
