#include "client/bench/charts.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/html.h"
#include "client/bench/statistics.h"

namespace quantd::bench {
namespace {

constexpr std::array kColors = {"#2b6cb0", "#dd6b20", "#2f855a", "#c53030", "#6b46c1", "#b7791f",
                                "#00838f", "#b83280", "#4a5568", "#7cb342", "#6d4c41"};

// A plot whose points are given as shares of its width, and as values from `least` to `most`.
class Chart {
 public:
  Chart(double least, double most, std::string_view across, std::string_view up) {
    // Files may hold any number.
    least = std::clamp(least, 0.0, 1.0);
    const double span = std::clamp(most - least, 1e-3, 1e9);
    double step = std::pow(10, std::floor(std::log10(span)));
    if (span / step < 4) step /= span / step < 2 ? 5 : 2;
    const auto first = static_cast<int>(least / step),
               last = static_cast<int>((least + span * 1.03) / step) + 1;
    bottom_ = first * step, top_ = last * step;
    for (int i = first; i <= last; ++i) {
      absl::StrAppendFormat(&svg_, R"(<path d="M%g %.1fH%g" stroke="#e2e6ec"/>)", X(0), Y(i * step),
                            X(1));
      Label(X(0) - 8, Y(i * step) + 4, "end", absl::StrCat(i * step));
    }
    Label(X(0.5), 352, "middle", across);
    Label(X(0) - 8, 14, "start", up);
  }

  static double X(double share) { return 60 + 880 * share; }
  double Y(double value) const { return 310 - 280 * (value - bottom_) / (top_ - bottom_); }

  void Add(std::string_view markup) { svg_ += markup; }
  void Label(double x, double y, std::string_view anchor, std::string_view text) {
    absl::StrAppendFormat(&svg_, R"(<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>)", x, y,
                          anchor, EscapeHtml(text));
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
                          X(share), Y(value), style, EscapeHtml(tip));
  }

  std::string Markup() const {
    return absl::StrCat(R"(<svg viewBox="0 0 960 360" role="img">)", svg_, "</svg>\n");
  }

 private:
  double bottom_, top_;
  std::string svg_;
};

struct Point {
  // Its time in seconds, or where a run has none, its place among the card's.
  double when, speed;
};

bool IsTimed(const Place& place, const Timeline& timeline) {
  return std::ranges::none_of(timeline.Of(place), [](const DeviceRun* run) {
    return TimeOf(run->Field("time")) == absl::InfinitePast();
  });
}

std::vector<Point> LineOf(const Place& place, const Timeline& timeline,
                          const std::vector<KernelSpeed>& slow_kernels, bool timed) {
  const auto family = slow_kernels.empty() ? std::nullopt : std::optional(slow_kernels[0].family);
  std::vector<Point> points;
  for (auto number = -static_cast<double>(timeline.Of(place).size());
       const DeviceRun* run : timeline.Of(place)) {
    const double when =
        timed ? absl::ToDoubleSeconds(TimeOf(run->Field("time")) - absl::UnixEpoch()) : ++number;
    if (const auto speed = timeline.Speed(*run, family)) points.push_back({when, *speed});
  }
  return points;
}

// What some lines span. Small differences stay small.
struct Bounds {
  double first = INFINITY, last = -INFINITY, least = 0.88, most = 1.04;

  void Take(const std::vector<Point>& points) {
    for (const Point& point : points) {
      first = std::min(first, point.when), last = std::max(last, point.when);
      least = std::min(least, point.speed), most = std::max(most, point.speed);
    }
  }
  double Share(const Point& point) const {
    return last > first ? (point.when - first) / (last - first) : 1;
  }
};

}  // namespace

std::string BandwidthChart(const Devices& devices) {
  // GB/s on each device, by kernel and by the logarithm of a launch's bytes.
  std::map<std::string, std::map<double, std::vector<double>>> lines;
  std::vector<double> peaks;
  double top = 0, first = 99, last = 0;
  for (const DeviceRun* device : devices) {
    for (const Row& row : device->rows) {
      const double rate = row.bytes_per_second / 1e9, size = std::log10(row.bytes);
      if (!(rate > 0 && size >= 0 && size < 18)) continue;
      lines[row.kernel][size].push_back(rate);
      if (row.peak_ratio > 0) peaks.push_back(rate / row.peak_ratio);
      top = std::max(top, rate), first = std::min(first, std::floor(size)),
      last = std::max(last, std::floor(size) + 1);
    }
  }
  if (peaks.empty()) return "";
  const double peak = Median(peaks);
  Chart chart(0, std::max(top, peak), "bytes read and written by one cast",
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
      const double rate = Median(rates);
      absl::StrAppendFormat(&path, "%.1f,%.1f ", Chart::X(share(size)), chart.Y(rate));
      chart.Dot(share(size), rate, absl::StrFormat(R"(fill="%s")", color),
                absl::StrFormat("%s: %.4g GB/s", kernel, rate));
    }
    chart.Add(
        absl::StrFormat(R"(<polyline points="%s" fill="none" stroke="%s" stroke-dasharray="%s"/>)",
                        path, color, dashed ? "3 3" : "none"));
    absl::StrAppendFormat(&keys, R"(<span class="key"><b style="color:%s">%s</b> %s</span>)", color,
                          dashed ? "┅" : "━", EscapeHtml(kernel));
  }
  return absl::StrCat("<h3>Bandwidth against size</h3>", chart.Markup(), "<p>", keys, "</p>\n");
}

std::string SpreadChart(Devices devices) {
  std::erase_if(devices, [](const DeviceRun* device) { return !device->relative_speed; });
  if (devices.empty()) return "";
  std::ranges::sort(devices, {}, [](const DeviceRun* device) { return device->relative_speed; });
  Chart chart(std::min(*devices[0]->relative_speed, 0.9) - 0.01,
              std::max(*devices.back()->relative_speed, 1.05), "devices, slowest first",
              "speed over the median of the others");
  chart.Level(1, "");
  for (double place = 0.5; const DeviceRun* device : devices) {
    const double share = place++ / static_cast<double>(devices.size());
    chart.Dot(share, *device->relative_speed,
              absl::StrFormat(R"(class="%s")", NameOf(device->verdict)),
              absl::StrFormat("%s: %.3f, %s", device->place.Name(), *device->relative_speed,
                              NameOf(device->verdict)));
    if (device->verdict != Verdict::kOk && devices.size() <= 40)
      chart.Label(Chart::X(share), chart.Y(*device->relative_speed) + 18, "middle",
                  NameOf(device->verdict));
  }
  return "<h3>Spread over the fleet</h3>" + chart.Markup();
}

std::string HistoryChart(const Devices& devices, const Timeline& timeline) {
  const bool timed = std::ranges::all_of(
      devices, [&](const DeviceRun* one) { return IsTimed(one->place, timeline); });
  std::vector<std::vector<Point>> lines;
  Bounds bounds;
  for (const DeviceRun* device : devices)
    bounds.Take(lines.emplace_back(LineOf(device->place, timeline, device->slow_kernels, timed)));
  if (std::ranges::none_of(lines, [](const auto& line) { return line.size() > 1; })) return "";
  Chart chart(bounds.least - 0.01, bounds.most, timed ? "time, in UTC" : "runs, the latest last",
              "speed over the model's median today");
  // The lines that need attention go on top.
  std::string marked;
  std::multimap<double, std::string> ends;
  for (size_t i = 0; i < lines.size(); ++i) {
    const DeviceRun& device = *devices[i];
    const bool slow = device.verdict == Verdict::kSlow || !device.regressions.empty();
    std::string path;
    for (const Point& point : lines[i])
      absl::StrAppendFormat(&path, "%.0f,%.1f ", Chart::X(bounds.Share(point)),
                            chart.Y(point.speed));
    const std::string line =
        absl::StrFormat(R"(<polyline points="%s" class="%s"><title>%s</title></polyline>)", path,
                        slow                  ? "marked"
                        : devices.size() > 40 ? "faint"
                                              : "",
                        EscapeHtml(device.place.Name()));
    slow ? void(marked += line) : chart.Add(line);
    if (slow && !lines[i].empty()) ends.emplace(lines[i].back().speed, device.place.host);
  }
  chart.Add(marked);
  // A name that would overlap the one below it is left out.
  for (double below = INFINITY; const auto& [speed, host] : ends) {
    if (below - chart.Y(speed) < 14) continue;
    below = chart.Y(speed);
    chart.Label(Chart::X(1), below - 8, "end", host);
  }
  for (int quarter = 0; timed && quarter <= 4; ++quarter) {
    const absl::Time time =
        absl::UnixEpoch() + absl::Seconds(std::lerp(bounds.first, bounds.last, quarter / 4.0));
    chart.Label(Chart::X(quarter / 4.0), 330, quarter == 4 ? "end" : "middle",
                absl::FormatTime("%Y-%m-%d %H:%M", time, absl::UTCTimeZone()));
  }
  return "<h3>History</h3>" + chart.Markup();
}

std::string Sparkline(const Place& place, const Timeline& timeline,
                      const std::vector<KernelSpeed>& slow_kernels) {
  const std::vector<Point> points = LineOf(place, timeline, slow_kernels, IsTimed(place, timeline));
  if (points.size() < 2) return "";
  Bounds bounds;
  bounds.Take(points);
  std::string path;
  for (const Point& point : points) {
    absl::StrAppendFormat(&path, "%.0f,%.0f ", 2 + 116 * bounds.Share(point),
                          26 - 24 * (point.speed - bounds.least) / (bounds.most - bounds.least));
  }
  return absl::StrFormat(
      R"(<svg class="spark" viewBox="0 0 120 28" role="img"><title>%d runs, from %.3f to %.3f</title><polyline points="%s"/></svg>)",
      points.size(), points.front().speed, points.back().speed, path);
}

}  // namespace quantd::bench
