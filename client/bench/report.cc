#include "client/bench/report.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "base/printable.h"
#include "client/bench/findings.h"
#include "client/bench/readings.h"

namespace quantd::bench {
namespace {

std::string Columns(int name_width) {
  return absl::StrFormat("%-*s %-15s %9s %10s %8s %13s %6s %7s\n", name_width, "OpName",
                         "Problem Shape", "Sim", "Us", "GB/s", "Mem BW Util %", "Limit", "Spread");
}

// A spreadsheet would run a cell that starts like a formula.
std::string CsvText(const std::string& text) {
  const bool formula = text.find_first_of("=+-@\t\r") == 0;
  const std::string cell = formula ? "'" + text : text;
  if (cell.find_first_of("\",;\r\n") == std::string::npos) return cell;
  return absl::StrCat("\"", absl::StrReplaceAll(cell, {{"\"", "\"\""}}), "\"");
}

// A sweep's line of CSV, up to its run.
std::string NoFigures(const Place& place, std::string_view verdict, size_t kernels) {
  return absl::StrCat(CsvText(place.host), ",", CsvText(place.address), ",", CsvText(place.device),
                      ",,", verdict, std::string(4 * kernels + 3, ','));
}

void AddOnce(std::vector<std::string>& list, const std::string& text) {
  if (std::ranges::count(list, text) == 0) list.push_back(text);
}

std::string Verdicts(const Results& results) {
  std::string text =
      absl::StrFormat("\n%4s %-12s %6s %6s  %s\n", "#", "Verdict", "Speed", "Noise", "Device");
  for (int number = 1; const DeviceRun& run : results.devices) {
    std::string device = absl::StrCat(run.place.Name(), ", ", run.Field("model"));
    if (results.runs.size() > 1) {
      absl::StrAppend(&device, ", driver ", run.Field("driver"), ", quantd ",
                      run.Field("quantd_version"), ", ",
                      run.Field("time").empty() ? "no time" : run.Field("time"),
                      run.current ? "" : " (earlier)");
    }
    absl::StrAppendFormat(&text, "%4d %-12s %6s %5.0f%%  %s\n", number++,
                          run.verdict == Verdict::kSlow ? "SLOW" : NameOf(run.verdict),
                          run.relative_speed ? absl::StrFormat("%.3f", *run.relative_speed) : "-",
                          100 * run.noise, Printable(device));
  }
  return text;
}

std::string LinesOf(const Finding& finding) {
  std::string text = Printable(
      absl::StrCat(absl::AsciiStrToUpper(finding.KindName()), " ", finding.place.Name(), ": ",
                   finding.reason, finding.since.empty() ? "" : "; since ", finding.since));
  if (const std::string readings = DescribeReadings(finding.readings); !readings.empty())
    absl::StrAppend(&text, "\n  ", Printable(absl::StrCat(finding.model, ": ", readings)));
  return text + "\n";
}

std::vector<double> Numbers(const Config& list) {
  std::vector<double> numbers;
  for (const Config& value : list) {
    if (value.is_number()) numbers.push_back(value);
  }
  return numbers;
}

}  // namespace

std::string TableHeader(const DeviceRun& run, int name_width) {
  const Config& peak = Member(run.json, "peak_bytes_per_second");
  return absl::StrFormat("%s%s (%s), peak %.0f GB/s\n%s",
                         Member(run.json, "is_gpu") == true ? "" : "CPU back end: ",
                         Printable(run.Field("model")), Printable(run.Field("driver")),
                         peak.is_number() ? peak.get<double>() / 1e9 : 0, Columns(name_width));
}

std::string TableLine(const Row& row, int name_width) {
  const std::string start =
      absl::StrFormat("%-*s %-15s ", name_width, Printable(row.kernel), row.Shape());
  if (row.seconds == 0) return absl::StrCat(start, "failed: ", Printable(row.error), "\n");
  return absl::StrFormat("%s%9.3g %10.2f %8.1f %13.1f %6.3f %6.1f%%%s%s\n", start,
                         row.mean_squared_error, row.seconds * 1e6, row.bytes_per_second / 1e9,
                         100 * row.peak_ratio, row.limit_ratio, 100 * row.spread,
                         row.notes.empty() ? "" : "  ", Printable(row.notes));
}

std::string AsTable(const Results& results) {
  if (results.devices.empty()) return "";
  int width = 8;
  for (const DeviceRun& run : results.devices) {
    for (const Row& row : run.rows) width = std::max(width, static_cast<int>(row.kernel.size()));
  }
  const bool several = results.devices.size() > 1;
  std::string text = several ? "   # " + Columns(width) : TableHeader(results.devices[0], width);
  for (int number = 1; const DeviceRun& run : results.devices) {
    for (const Row& row : run.rows)
      absl::StrAppend(&text, several ? absl::StrFormat("%4d ", number) : "", TableLine(row, width));
    ++number;
  }
  return several ? text + Verdicts(results) : text;
}

std::string AsConclusion(const Results& results) {
  std::string text;
  for (const DeviceRun& device : results.devices) {
    for (const Regression& one : device.current ? device.regressions : std::vector<Regression>()) {
      absl::StrAppendFormat(&text, "%s  %s: %s %s at %.3f\n",
                            text.empty() ? "\nSlower than in the baseline:\n" : "",
                            Printable(device.place.Name()), Printable(one.row.kernel), one.shape,
                            one.row.relative_speed);
    }
  }
  text += results.findings.empty() ? "\n" : "\nNeeds attention:\n";
  for (const Finding& finding : results.findings) text += LinesOf(finding);
  return absl::StrCat(text, Summary(results), "\n");
}

std::string AsCsv(const Results& results) {
  const bool several = results.devices.size() + results.failures.size() > 1;
  std::vector<std::string> kernels;
  for (const DeviceRun& run : results.devices) {
    for (const Row& row : run.rows) AddOnce(kernels, row.kernel);
  }
  std::string text = several ? "host,address,device,model,verdict,M,K" : "M,K";
  for (const std::string& kernel : kernels) {
    for (const char* column : {"_sim", "_us", "_gb/s", "_memory_bw_util"})
      absl::StrAppend(&text, ",", CsvText(kernel + column));
  }
  if (several) text += ",run,time,driver,quantd_version";
  for (const DeviceRun& run : results.devices) {
    std::string start;
    for (const char* field : {"host", "address", "id", "model"})
      absl::StrAppend(&start, CsvText(run.Field(field)), ",");
    absl::StrAppend(&start, NameOf(run.verdict), ",");
    std::string end = "," + CsvText(run.run);
    for (const char* field : {"time", "driver", "quantd_version"})
      absl::StrAppend(&end, ",", CsvText(run.Field(field)));
    std::vector<std::string> shapes;
    std::map<std::pair<std::string, std::string>, std::string> cells;
    for (const Row& row : run.rows) {
      const std::string shape = absl::StrCat(row.rows, ",", row.columns);
      AddOnce(shapes, shape);
      if (row.seconds == 0) continue;
      cells[{shape, row.kernel}] =
          absl::StrCat(",", row.mean_squared_error, ",", row.seconds * 1e6, ",",
                       row.bytes_per_second / 1e9, ",", 100 * row.peak_ratio);
    }
    for (const std::string& shape : shapes) {
      absl::StrAppend(&text, "\n", several ? start : "", shape);
      for (const std::string& kernel : kernels)
        text += cells.try_emplace({shape, kernel}, ",,,,").first->second;
      if (several) text += end;
    }
  }
  for (const Failure& failure : results.failures) {
    if (several)
      absl::StrAppend(&text, "\n", NoFigures(failure.place, "failed", kernels.size()),
                      CsvText(failure.run), ",,,");
  }
  for (const Finding& finding : results.findings) {
    if (several && (finding.kind == Finding::kMissing || finding.kind == Finding::kUnswept))
      absl::StrAppend(&text, "\n", NoFigures(finding.place, finding.KindName(), kernels.size()),
                      ",,,");
  }
  return text + "\n";
}

std::string AsTrace(const Results& results) {
  Config events = Config::array();
  for (int process = 0; const DeviceRun& run : results.devices) {
    events.push_back(
        {{"ph", "M"},
         {"name", "process_name"},
         {"pid", process},
         {"args", {{"name", absl::StrCat(run.Field("model"), ", ", run.place.Name())}}}});
    double now = 0;
    for (const Row& row : run.rows) {
      const Config json = Config::parse(row.json);
      const auto launches =
          static_cast<double>(std::max<int64_t>(Count(Member(json, "launches_per_sample")), 0));
      const auto add = [&](const std::string& name, const char* category, double seconds) {
        events.push_back(
            {{"ph", "X"},
             {"name", name + " " + row.Shape()},
             {"cat", category},
             {"pid", process},
             {"tid", 0},
             {"ts", now},
             {"dur", seconds * launches * 1e6},
             {"args",
              {{"launches", launches}, {"us_per_launch", seconds * 1e6}, {"bytes", row.bytes}}}});
        now += seconds * launches * 1e6;
      };
      const std::vector<double> casts = Numbers(Member(json, "samples")),
                                traffic = Numbers(Member(json, "traffic_samples"));
      for (size_t i = 0; i < std::min(casts.size(), traffic.size()); ++i) {
        add(row.kernel, "cast", casts[i]);
        add("traffic only", "traffic", traffic[i]);
      }
    }
    ++process;
  }
  return Dump(Config{{"traceEvents", events}});
}

}  // namespace quantd::bench
