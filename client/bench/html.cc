// The web page: the findings, and then each model's charts and devices.
#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/html.h"
#include "client/bench/charts.h"
#include "client/bench/findings.h"
#include "client/bench/readings.h"
#include "client/bench/report.h"

namespace quantd::bench {
namespace {

// A fleet's rows can be tens of megabytes of text.
constexpr size_t kMostRowsListed = 10'000;
// A longer table of devices starts folded.
constexpr size_t kMostDevicesShown = 32;

constexpr std::string_view kStyle = R"(
th, td:first-child { white-space: nowrap } td:nth-child(2) { min-width: 21em }
.ok, .alone { fill: #2b6cb0 }
.slow, .failed, .missing, .regressed { fill: #c53030; color: #c53030; font-weight: bold }
.busy, .inconclusive, .degraded, .unswept { fill: #b7791f; color: #975a16 }
polyline:not([stroke]) { fill: none; stroke: #2b6cb0; stroke-width: 1.5 }
svg polyline.faint { stroke-opacity: .06 } svg polyline.marked { stroke: #c53030; stroke-width: 2 }
.spark { width: 120px; height: 28px; background: #f4f6f9 }
)";

std::string Small(std::string_view text) {
  return text.empty() ? "" : absl::StrCat("<small>", EscapeHtml(text), "</small>");
}

std::string PlaceCell(const Place& place) {
  return absl::StrCat("<td>", EscapeHtml(Place{place.host, place.address}.Name()),
                      Small(place.device));
}

std::string FindingsTable(const Results& results, const Timeline& timeline) {
  if (results.findings.empty()) return "";
  const bool history = timeline.HasSeveralRuns();
  std::string html = absl::StrCat(
      "<h2>Needs attention</h2>\n<table><tr><th>Finding<th>Where<th>What, and NVML's readings",
      history ? "<th>History\n" : "\n");
  std::vector<Finding> findings = results.findings;
  std::ranges::stable_sort(findings, std::greater(), &Finding::kind);
  for (const Finding& finding : findings) {
    absl::StrAppendFormat(&html, R"(<tr><td class="%1$s">%1$s%2$s%3$s<td>%4$s%5$s%6$s)",
                          finding.KindName(), PlaceCell(finding.place), Small(finding.model),
                          EscapeHtml(finding.reason),
                          Small(finding.since.empty() ? "" : "since " + finding.since),
                          Small(DescribeReadings(finding.readings)));
    absl::StrAppend(
        &html, history ? "<td>" + Sparkline(finding.place, timeline, finding.kernels) : "", "\n");
  }
  return html + "</table>\n";
}

// When each pair of versions was in use.
std::string VersionsTable(const Devices& devices, const Timeline& timeline) {
  struct Use {
    std::set<std::string> times, cards;
  };
  std::map<std::pair<std::string, std::string>, Use> uses;
  for (const DeviceRun* device : devices) {
    for (const DeviceRun* run : timeline.Of(device->place)) {
      Use& use = uses[{run->Field("driver"), run->Field("quantd_version")}];
      use.times.insert(run->Field("time").empty() ? "not recorded" : run->Field("time"));
      use.cards.insert(device->place.Card());
    }
  }
  std::string html =
      "<table><tr><th>quantd<th>Driver<th>Devices<th>First measured<th>Last measured\n";
  for (const auto& [versions, use] : uses) {
    absl::StrAppend(&html, "<tr><td>", EscapeHtml(versions.second), "<td>",
                    EscapeHtml(versions.first), "<td>", use.cards.size(), "<td>",
                    EscapeHtml(*use.times.begin()), "<td>", EscapeHtml(*use.times.rbegin()), "\n");
  }
  return html + "</table>\n";
}

std::string DeviceTable(Devices devices, const Timeline& timeline) {
  std::ranges::stable_sort(devices, {}, [](const DeviceRun* one) { return one->relative_speed; });
  const bool history = timeline.HasSeveralRuns();
  std::string html =
      absl::StrCat("<details", devices.size() > kMostDevicesShown ? "" : " open",
                   "><summary>Every device, the slowest first</summary>\n",
                   "<table><tr><th>Verdict<th>Where<th>Speed<th>Driver, and NVML's readings",
                   history ? "<th>History\n" : "\n");
  for (const DeviceRun* device : devices) {
    absl::StrAppendFormat(
        &html, R"(<tr><td class="%1$s">%1$s%2$s<td>%3$s<td>%4$s%5$s)", NameOf(device->verdict),
        PlaceCell(device->place),
        device->relative_speed ? absl::StrFormat("%.3f", *device->relative_speed) : "",
        EscapeHtml(device->Field("driver")),
        Small(DescribeReadings(Member(device->json, "readings"))));
    absl::StrAppend(
        &html, history ? "<td>" + Sparkline(device->place, timeline, device->slow_kernels) : "",
        "\n");
  }
  return html + "</table></details>\n";
}

std::string EveryRow(const Results& results) {
  size_t rows = 0;
  for (const DeviceRun& device : results.devices) rows += device.rows.size();
  if (rows > kMostRowsListed)
    return absl::StrCat("<p>Its ", rows,
                        " rows are too many to list here. The JSON and the CSV have them.</p>");
  return absl::StrCat("<details><summary>Every row</summary><pre>", EscapeHtml(AsTable(results)),
                      "</pre></details>");
}

}  // namespace

std::string AsHtml(const Results& results, const Timeline& timeline) {
  std::map<std::string, Devices> models;
  for (const DeviceRun& device : results.devices) {
    if (device.current) models[device.Field("model")].push_back(&device);
  }
  const std::string started = results.runs.empty() ? "" : results.runs.back().started;
  std::string html =
      absl::StrCat(PageHead("quantd benchmark", kStyle), "<p><b>", EscapeHtml(Summary(results)),
                   "</b>", Small(started.empty() ? "" : "The last run started at " + started),
                   "</p>\n", FindingsTable(results, timeline));
  for (const auto& [model, devices] : models) {
    absl::StrAppend(
        &html, "<h2>",
        Member(devices[0]->json, "is_gpu") == true ? "" : "CPU back end: ", EscapeHtml(model),
        "</h2>\n", VersionsTable(devices, timeline), HistoryChart(devices, timeline),
        SpreadChart(devices), BandwidthChart(devices), DeviceTable(devices, timeline));
  }
  return absl::StrCat(html, EveryRow(results), "</html>\n");
}

}  // namespace quantd::bench
