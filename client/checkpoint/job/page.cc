#include "client/checkpoint/job/page.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/html.h"
#include "base/printable.h"
#include "client/checkpoint/calibration/statistics.h"
#include "client/checkpoint/choose/target.h"
#include "re2/re2.h"

namespace quantd {
namespace {

constexpr std::string_view kStyle = R"(
.choices td { white-space: nowrap } .choices td:first-child { white-space: normal }
td span, .key span { padding: .1em .5em; border-radius: 3px }
)";

double Number(const Json& json) { return json.is_number() ? json.get<double>() : 0; }
std::string Shown(const Json& json) { return EscapeHtml(Printable(Text(json))); }
std::string Bytes(const Json& json) { return FormatBytes(Number(json)); }

// From warm for few bits to cool for many.
std::string Chip(const Json& scheme, std::string_view tip = "") {
  static const std::map<std::string, std::string_view> colors = {
      {"int3", "#f4a582"}, {"int4", "#fddbc7"}, {"nvfp", "#f6e8a6"},
      {"int5", "#d9f0d3"}, {"int6", "#d1e5f0"}, {"int8", "#92c5de"}};
  const auto color = colors.find(Text(scheme).substr(0, 4));
  return absl::StrFormat(R"(<span style="background:%s" title="%s">%s</span>)",
                         color == colors.end() ? "#e2e6ec" : color->second, tip, Shown(scheme));
}

// The divergence falls by a quarter with each bit, so its axis is one of powers of ten.
std::string Curve(const Json& size) {
  std::vector<std::pair<double, double>> points;
  for (const Json& point : Member(size, "curve")) {
    if (const double kl = Number(Member(point, "forecast_kl")); kl > 0)
      points.emplace_back(Number(Member(point, "bits")), std::log10(kl));
  }
  if (points.size() < 2) return "";
  const double own_bits = Number(Member(size, "bits")),
               own_kl = Number(Member(size, "forecast_kl")),
               own = own_kl > 0 ? std::log10(own_kl) : points.back().second;
  const int left = static_cast<int>(points.front().first),
            right = static_cast<int>(std::ceil(std::max(points.back().first, own_bits))),
            top = static_cast<int>(std::floor(points.front().second)) + 1,
            bottom = static_cast<int>(std::floor(std::min(points.back().second, own)));
  const auto x = [&](double bits) { return 70 + 860 * (bits - left) / (right - left); };
  const auto y = [&](double power) { return 310 - 280 * (power - bottom) / (top - bottom); };
  std::string svg = R"(<text x="10" y="14">forecast KL divergence</text>)";
  for (int power = bottom; power <= top; ++power) {
    absl::StrAppendFormat(
        &svg,
        R"(<path d="M70 %.1fH930" stroke="#e2e6ec"/><text x="62" y="%.1f" text-anchor="end">%g</text>)",
        y(power), y(power) + 4, std::pow(10, power));
  }
  for (int bits = left; bits <= right; ++bits) {
    absl::StrAppendFormat(
        &svg,
        R"(<g text-anchor="middle"><text x="%1$.1f" y="330">%2$d bits</text><text x="%1$.1f" y="346">%3$s</text></g>)",
        x(bits), bits, FormatBytes(bits * Number(Member(size, "weights")) / 8));
  }
  std::string line;
  for (const auto& [bits, power] : points) {
    absl::StrAppendFormat(&line, "%.1f,%.1f ", x(bits), y(power));
    absl::StrAppendFormat(
        &svg,
        R"(<circle cx="%.1f" cy="%.1f" r="3" fill="#2b6cb0"><title>%.2f bits: %.3g</title></circle>)",
        x(bits), y(power), bits, std::pow(10, power));
  }
  return absl::StrFormat(
      R"(<h2>Size against error</h2>
<svg viewBox="0 0 960 360" role="img">%1$s<polyline points="%2$s" fill="none" stroke="#2b6cb0"/>
<circle cx="%3$.1f" cy="%4$.1f" r="6" fill="#dd6b20"/><text x="%3$.1f" y="%4$.1f" dy="-12">this checkpoint</text></svg>
)",
      svg, line, x(own_bits), y(own));
}

// A row for each of the model's blocks, and a column for each of a block's layers.
std::string Choices(const Json& layers) {
  static const RE2 numbered(R"((.*?\.)(\d{1,9})\.(.+))");
  std::map<std::pair<std::string, int>, std::map<std::string, std::string>> blocks;
  std::map<std::string, std::string> columns;
  std::string others;
  for (const Json& layer : layers) {
    std::string tip = Bytes(Member(layer, "bytes")), list, leaf;
    if (layer.contains("forecast_kl"))
      absl::StrAppendFormat(&tip, ", and a forecast KL of %.3g", Number(layer["forecast_kl"]));
    const std::string chip = Chip(Member(layer, "scheme"), tip);
    if (int number = 0;
        RE2::FullMatch(Text(Member(layer, "module")), numbered, &list, &number, &leaf)) {
      blocks[{list, number}][leaf] = chip;
      columns[leaf] = Shown(leaf);
    } else {
      absl::StrAppend(&others, R"(<span class="key">)", Shown(Member(layer, "module")), " ", chip,
                      "</span>");
    }
  }
  std::string html =
      absl::StrCat("<h2>Each layer's scheme</h2>\n<p>", others,
                   "</p>\n<div style=\"overflow-x:auto\"><table class=\"choices\"><tr><th>Block");
  for (const auto& [leaf, shown] : columns) absl::StrAppend(&html, "<th>", shown);
  for (auto& [block, chips] : blocks) {
    absl::StrAppend(&html, "\n<tr><td>", Shown(block.first), block.second);
    for (const auto& [leaf, shown] : columns) absl::StrAppend(&html, "<td>", chips[leaf]);
  }
  return html + "\n</table></div>\n";
}

std::string Roles(const Json& roles) {
  std::string html = "<h2>Roles</h2>\n<table><tr><th>Role<th>Scheme<th>Tensors<th>Size<th>From\n";
  for (const Json& role : roles) {
    absl::StrAppend(&html, "<tr><td>", Shown(Member(role, "role")), "<td>",
                    Chip(Member(role, "scheme")), "<td>", Count(Member(role, "tensors")), "<td>",
                    Bytes(Member(role, "output_bytes")), "<td>", Bytes(Member(role, "input_bytes")),
                    "\n");
  }
  return html + "</table>\n";
}

std::string Loaders(const Json& loaders) {
  std::string html = "<h2>Loaders</h2>\n<table><tr><th>Loader<th>Verdict<th>Why\n";
  for (const auto& [name, verdict] : loaders.items()) {
    absl::StrAppend(&html, "<tr><td>", Shown(name), " ", Shown(Member(verdict, "version")), "<td>",
                    Shown(Member(verdict, "verdict")), "<td>", Shown(Member(verdict, "why")), "\n");
  }
  return html + "</table>\n";
}

std::string Tensors(const Json& tensors) {
  std::string html =
      "<details><summary>Every tensor</summary>\n"
      "<table><tr><th>Tensor<th>Format, or why it has none<th>Size<th>SQNR\n";
  for (const Json& tensor : tensors) {
    const Json& sqnr = Member(tensor, "sqnr_db");
    absl::StrAppend(&html, "<tr><td>", Shown(Member(tensor, "name")), "<td>",
                    Shown(Member(tensor, tensor.contains("reason") ? "reason" : "format")), "<td>",
                    Bytes(Member(tensor, "output_bytes")), "<td>",
                    sqnr.is_number() ? absl::StrFormat("%.1f dB", Number(sqnr)) : "", "\n");
  }
  return html + "</table></details>\n";
}

}  // namespace

std::string PageOf(const Json& report) {
  const Json& size = Member(report, "size");
  std::string html = absl::StrCat(PageHead("quantd quantize", kStyle), "<p>",
                                  Member(report, "dry_run") == true ? "Would write " : "Wrote ",
                                  Shown(Member(report, "destination")), ": ",
                                  Bytes(Member(report, "output_bytes")), " from ",
                                  Bytes(Member(report, "input_bytes")), ".");
  if (!size.is_null())
    absl::StrAppendFormat(&html, " That is %.2f bits for each weight.",
                          Number(Member(size, "bits")));
  if (size.contains("forecast_kl"))
    absl::StrAppendFormat(
        &html, " The forecast KL divergence is %.3g%s.", Number(size["forecast_kl"]),
        Chosen{.forecast_is_partial = size.contains("forecast_is_partial")}.Caveat());
  if (const Json& origin = Member(report, "calibration"); !origin.is_null())
    absl::StrAppend(&html, " Calibration: ", EscapeHtml(DescribeOrigin(origin, Printable)), ".");
  for (const Json& warning : Member(report, "warnings"))
    absl::StrAppend(&html, "\n<p><b>Warning:</b> ", Shown(warning));
  return absl::StrCat(html, "\n", Curve(size),
                      size.is_null() ? "" : Choices(Member(size, "layers")),
                      Roles(Member(report, "roles")), Loaders(Member(report, "loaders")),
                      Tensors(Member(report, "tensors")));
}

}  // namespace quantd
