// The web page: charts as inline SVG, and tables.
#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "client/bench/report.h"

namespace quantd::bench {
namespace {

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>quantd benchmark</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 960px; margin: 2em auto; padding: 0 1em }
svg { width: 100%; font-size: 12px } svg text { fill: #4a5568 }
table { border-collapse: collapse; width: 100% } pre { overflow-x: auto; font-size: 12px }
th, td { text-align: left; padding: .2em .7em; border-bottom: 1px solid #e2e6ec; overflow-wrap: anywhere }
th, td:first-child { white-space: nowrap }
.key { display: inline-block; margin-right: 1.2em }
.ok, .alone { fill: #2b6cb0 } .slow, .failed { fill: #c53030; color: #c53030; font-weight: bold }
.busy { fill: #b7791f; color: #b7791f }
</style>
<h1>quantd benchmark</h1>
)";

constexpr std::array kColors = {"#2b6cb0", "#dd6b20", "#2f855a", "#c53030", "#6b46c1", "#b7791f",
                                "#00838f", "#b83280", "#4a5568", "#7cb342", "#6d4c41"};

std::string Escaped(std::string_view text) {
  return absl::StrReplaceAll(text,
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}});
}

// A plot whose points are given as shares of its width, and as values up to `top`.
class Chart {
 public:
  Chart(double top, std::string_view across, std::string_view up) {
    double step = std::pow(10, std::floor(std::log10(top)));
    if (top / step < 4) step /= top / step < 2 ? 5 : 2;
    const int steps = static_cast<int>(top * 1.03 / step) + 1;
    top_ = steps * step;
    for (int i = 0; i <= steps; ++i) {
      absl::StrAppendFormat(&svg_, R"(<path d="M%g %.1fH%g" stroke="#e2e6ec"/>)", X(0), Y(i * step),
                            X(1));
      Label(X(0) - 8, Y(i * step) + 4, "end", absl::StrCat(i * step));
    }
    Label(X(0.5), 352, "middle", across);
    Label(X(0) - 8, 14, "start", up);
  }

  static double X(double share) { return 60 + 880 * share; }
  double Y(double value) const { return 310 - 280 * value / top_; }

  void Add(std::string_view markup) { svg_ += markup; }
  void Label(double x, double y, std::string_view anchor, std::string_view text) {
    absl::StrAppendFormat(&svg_, R"(<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>)", x, y,
                          anchor, Escaped(text));
  }
  void Level(double value, std::string_view text) {
    absl::StrAppendFormat(&svg_,
                          R"(<path d="M%g %.1fH%g" stroke="#1c2330" stroke-dasharray="6 4"/>)",
                          X(0), Y(value), X(1));
    Label(X(0) + 4, Y(value) - 6, "start", text);
  }
  void Dot(double share, double value, std::string_view style, std::string_view tip) {
    absl::StrAppendFormat(&svg_,
                          R"(<circle cx="%.1f" cy="%.1f" r="4" %s><title>%s</title></circle>)",
                          X(share), Y(value), style, Escaped(tip));
  }

  std::string Markup() const {
    return absl::StrCat(R"(<svg viewBox="0 0 960 360" role="img">)", svg_, "</svg>\n");
  }

 private:
  double top_;
  std::string svg_;
};

using Runs = std::vector<const DeviceRun*>;

std::string BandwidthChart(const Runs& runs) {
  // GB/s on each device, by kernel and by the logarithm of a launch's bytes.
  std::map<std::string, std::map<double, std::vector<double>>> lines;
  std::vector<double> peaks;
  double top = 0, first = 99, last = 0;
  for (const DeviceRun* run : runs) {
    for (const Row& row : run->rows) {
      const double rate = row.Number("bytes_per_second") / 1e9,
                   size = std::log10(row.Number("bytes"));
      if (!(rate > 0 && size >= 0 && size < 18)) continue;
      lines[row.kernel][size].push_back(rate);
      if (row.Number("peak_ratio") > 0) peaks.push_back(rate / row.Number("peak_ratio"));
      top = std::max(top, rate), first = std::min(first, std::floor(size)),
      last = std::max(last, std::floor(size) + 1);
    }
  }
  if (peaks.empty()) return "";
  const double peak = Quantile(peaks, 0.5);
  Chart chart(std::max(top, peak), "bytes read and written by one cast",
              "GB/s, the median over the devices");
  chart.Level(peak, absl::StrFormat("roofline, %.0f GB/s", peak));
  const auto share = [&](double size) { return (size - first) / (last - first); };
  for (auto power = static_cast<int>(first); power <= last; ++power) {
    chart.Label(Chart::X(share(power)), 330, power == last ? "end" : "middle",
                absl::StrCat(std::pow(10, power % 3), " ",
                             std::array{"", "k", "M", "G", "T", "P", "E"}[power / 3], "B"));
  }
  std::string keys;
  for (size_t index = 0; const auto& [kernel, points] : lines) {
    const char* color = kColors[index % kColors.size()];
    const bool dashed = index++ / kColors.size() % 2 == 1;
    std::string path;
    for (const auto& [size, rates] : points) {
      const double rate = Quantile(rates, 0.5);
      absl::StrAppendFormat(&path, "%.1f,%.1f ", Chart::X(share(size)), chart.Y(rate));
      chart.Dot(share(size), rate, absl::StrFormat(R"(fill="%s")", color),
                absl::StrFormat("%s: %.4g GB/s", kernel, rate));
    }
    chart.Add(
        absl::StrFormat(R"(<polyline points="%s" fill="none" stroke="%s" stroke-dasharray="%s"/>)",
                        path, color, dashed ? "3 3" : "none"));
    absl::StrAppendFormat(&keys, R"(<span class="key"><b style="color:%s">%s</b> %s</span>)", color,
                          dashed ? "┅" : "━", Escaped(kernel));
  }
  return absl::StrCat("<h3>Bandwidth against size</h3>", chart.Markup(), "<p>", keys, "</p>\n");
}

std::string SpreadChart(Runs runs) {
  std::erase_if(runs, [](const DeviceRun* run) { return !run->relative_speed; });
  if (runs.empty()) return "";
  std::ranges::sort(runs, {}, [](const DeviceRun* run) { return run->relative_speed; });
  Chart chart(std::max(*runs.back()->relative_speed, 1.0), "devices, slowest first",
              "speed over the median of the others");
  chart.Level(1, "");
  for (double place = 0.5; const DeviceRun* run : runs) {
    const double share = place++ / static_cast<double>(runs.size());
    chart.Dot(
        share, *run->relative_speed, absl::StrFormat(R"(class="%s")", NameOf(run->verdict)),
        absl::StrFormat("%s: %.3f, %s", run->Name(), *run->relative_speed, NameOf(run->verdict)));
    if (run->verdict != Verdict::kOk && runs.size() <= 40)
      chart.Label(Chart::X(share), chart.Y(*run->relative_speed) + 18, "middle",
                  NameOf(run->verdict));
  }
  return "<h3>Spread over the fleet</h3>" + chart.Markup();
}

std::string DeviceTable(Runs runs) {
  std::ranges::stable_sort(runs, {}, [](const DeviceRun* run) { return run->relative_speed; });
  std::string html = "<table><tr><th>Verdict<th>Speed<th>Host<th>Address<th>Device<th>Driver\n";
  for (const DeviceRun* run : runs) {
    absl::StrAppendFormat(&html, R"(<tr><td class="%1$s">%1$s<td>%2$s)", NameOf(run->verdict),
                          run->relative_speed ? absl::StrFormat("%.3f", *run->relative_speed) : "");
    for (const char* field : {"host", "address", "id", "driver"})
      absl::StrAppend(&html, "<td>", Escaped(run->Field(field)));
  }
  return html + "</table>\n";
}

}  // namespace

std::string AsHtml(const Results& results) {
  std::map<std::string, Runs> models;
  for (const DeviceRun& run : results.devices) models[run.Field("model")].push_back(&run);
  const auto count = [&](Verdict verdict) {
    return std::ranges::count(results.devices, verdict, &DeviceRun::verdict);
  };
  std::string html = absl::StrFormat(
      "%s<p>Devices: %d. Slow: %d. Busy with other processes: %d. Failures: %d.</p>\n", kHead,
      results.devices.size(), count(Verdict::kSlow), count(Verdict::kBusy),
      results.failures.size());
  if (const std::string problems = ListProblems(results); !problems.empty())
    absl::StrAppend(&html, R"(<pre class="failed">)", Escaped(problems), "</pre>\n");
  for (const auto& [model, runs] : models) {
    absl::StrAppend(&html, "<h2>",
                    Member(runs[0]->json, "is_gpu") == true ? "" : "CPU back end: ", Escaped(model),
                    "</h2>\n", BandwidthChart(runs), SpreadChart(runs), DeviceTable(runs));
  }
  return absl::StrCat(html, "<p><details><summary>Every row</summary><pre>",
                      Escaped(AsTable(results)), "</pre></details></html>\n");
}

}  // namespace quantd::bench
