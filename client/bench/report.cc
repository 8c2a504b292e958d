#include "client/bench/report.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace quantd::bench {
namespace {

std::string Columns(int name_width) {
  return absl::StrFormat("%-*s %-15s %9s %10s %8s %13s %6s %7s\n", name_width, "OpName",
                         "Problem Shape", "Sim", "Us", "GB/s", "Mem BW Util %", "Limit", "Spread");
}

// A daemon's words must not steer the terminal.
std::string Printable(std::string text) {
  std::ranges::replace_if(text, [](char c) { return absl::ascii_iscntrl(c); }, '?');
  return text;
}

// A spreadsheet would run a cell that starts like a formula.
std::string CsvText(const std::string& text) {
  const bool formula = text.find_first_of("=+-@\t\r") == 0;
  const std::string cell = formula ? "'" + text : text;
  if (cell.find_first_of("\",;\r\n") == std::string::npos) return cell;
  return absl::StrCat("\"", absl::StrReplaceAll(cell, {{"\"", "\"\""}}), "\"");
}

void AddOnce(std::vector<std::string>& list, const std::string& text) {
  if (std::ranges::count(list, text) == 0) list.push_back(text);
}

std::string Verdicts(const Results& results) {
  std::string text =
      absl::StrFormat("\n%4s %-7s %6s %6s  %s\n", "#", "Verdict", "Speed", "Noise", "Device");
  for (int number = 1; const DeviceRun& run : results.devices) {
    absl::StrAppendFormat(&text, "%4d %-7s %6s %5.0f%%  %s\n", number++,
                          run.verdict == Verdict::kSlow ? "SLOW" : NameOf(run.verdict),
                          run.relative_speed ? absl::StrFormat("%.3f", *run.relative_speed) : "-",
                          100 * run.noise,
                          Printable(absl::StrCat(run.Name(), ", ", run.Field("model"))));
  }
  return text;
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
  if (row.seconds == 0)
    return absl::StrCat(start, "failed: ", Printable(Text(Member(row.json, "error"))), "\n");
  std::vector<std::string> notes;
  for (const Config& reason : Member(row.json, "throttle_reasons")) notes.push_back(Text(reason));
  if (Member(row.json, "cached") == true) notes.emplace_back("cached");
  if (row.Number("peak_ratio") > 1) notes.emplace_back("above peak");
  if (row.Number("other_processes") > 0) notes.emplace_back("GPU shared");
  return absl::StrFormat("%s%9.3g %10.2f %8.1f %13.1f %6.3f %6.1f%%%s%s\n", start,
                         row.Number("mean_squared_error"), row.seconds * 1e6,
                         row.Number("bytes_per_second") / 1e9, 100 * row.Number("peak_ratio"),
                         row.Number("limit_ratio"), 100 * row.Number("spread"),
                         notes.empty() ? "" : "  ", Printable(absl::StrJoin(notes, ", ")));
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

std::string ListProblems(const Results& results) {
  std::string text;
  for (const Failure& failure : results.failures) {
    absl::StrAppend(
        &text,
        Printable(absl::StrCat("FAILED ", failure.address, failure.device.empty() ? "" : " ",
                               failure.device, ": ", failure.error)),
        "\n");
  }
  for (const Regression& one : results.regressions) {
    absl::StrAppendFormat(&text, "REGRESSED %s: %s %s runs at %.3f of the baseline\n",
                          Printable(one.device), Printable(one.kernel), one.shape,
                          one.relative_speed);
  }
  return text;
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
  for (const DeviceRun& run : results.devices) {
    std::string start;
    for (const char* field : {"host", "address", "id", "model"})
      absl::StrAppend(&start, CsvText(run.Field(field)), ",");
    absl::StrAppend(&start, NameOf(run.verdict), ",");
    std::vector<std::string> shapes;
    std::map<std::pair<std::string, std::string>, std::string> cells;
    for (const Row& row : run.rows) {
      const std::string shape = absl::StrCat(row.rows, ",", row.columns);
      AddOnce(shapes, shape);
      if (row.seconds == 0) continue;
      cells[{shape, row.kernel}] =
          absl::StrCat(",", row.Number("mean_squared_error"), ",", row.seconds * 1e6, ",",
                       row.Number("bytes_per_second") / 1e9, ",", 100 * row.Number("peak_ratio"));
    }
    for (const std::string& shape : shapes) {
      absl::StrAppend(&text, "\n", several ? start : "", shape);
      for (const std::string& kernel : kernels)
        text += cells.try_emplace({shape, kernel}, ",,,,").first->second;
    }
  }
  for (const Failure& failure : results.failures) {
    if (several)
      absl::StrAppend(&text, "\n,", CsvText(failure.address), ",", CsvText(failure.device),
                      ",,failed,,", std::string(4 * kernels.size(), ','));
  }
  return text + "\n";
}

std::string AsTrace(const Results& results) {
  Config events = Config::array();
  for (int process = 0; const DeviceRun& run : results.devices) {
    events.push_back({{"ph", "M"},
                      {"name", "process_name"},
                      {"pid", process},
                      {"args", {{"name", absl::StrCat(run.Field("model"), ", ", run.Name())}}}});
    double now = 0;
    for (const Row& row : run.rows) {
      const double launches = row.Number("launches_per_sample");
      const auto add = [&](const std::string& name, const char* category, double seconds) {
        events.push_back({{"ph", "X"},
                          {"name", name + " " + row.Shape()},
                          {"cat", category},
                          {"pid", process},
                          {"tid", 0},
                          {"ts", now},
                          {"dur", seconds * launches * 1e6},
                          {"args",
                           {{"launches", launches},
                            {"us_per_launch", seconds * 1e6},
                            {"bytes", row.Number("bytes")}}}});
        now += seconds * launches * 1e6;
      };
      const std::vector<double> casts = row.Numbers("samples"),
                                traffic = row.Numbers("traffic_samples");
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
