#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <iostream>

#include <cmath>
#include "absl/strings/escaping.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "client/bench/judge.h"
#include "client/bench/report.h"
#include "client/bench/sweep.h"
#include "client/cli/commands.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

constexpr int kSamplesPerIteration = 10;

// A sweep is too long to lose to a slip in a path.
absl::Status PrepareFolders(const BenchFlags& flags) {
  std::error_code error;
  if (flags.export_csv || flags.trace) fs::create_directories(flags.output_dir, error);
  if (error) return ErrnoStatus(error.value(), flags.output_dir);
  if (fs::is_directory(flags.html)) return ErrnoStatus(EISDIR, flags.html);
  if (flags.html.empty() || fs::is_directory(fs::absolute(flags.html).parent_path()))
    return absl::OkStatus();
  return ErrnoStatus(ENOENT, flags.html);
}

absl::Status CheckInputsStay(const DaemonFlags& daemons, const BenchFlags& flags) {
  std::vector<NamedLocation> inputs = daemons.Files();
  inputs.push_back({"--baseline", flags.baseline});
  inputs.push_back({"--servers-file", flags.servers_file});
  for (const std::string& path : flags.merge) inputs.push_back({"--merge", path});
  return CheckApart(inputs, std::array{NamedLocation{"--html", flags.html}});
}

absl::Status Export(const BenchFlags& flags, const bench::Results& results) {
  const std::string stamp = absl::FormatTime("%Y%m%d_%H%M%S", absl::Now(), absl::LocalTimeZone());
  const auto save = [&](const fs::path& path, const std::string& content) {
    QD_RETURN_IF_ERROR(ReplaceFile(path, content));
    std::cerr << "Wrote " << path.native() << '\n';
    return absl::OkStatus();
  };
  const fs::path folder = flags.output_dir;
  absl::Status status;
  if (flags.export_csv)
    status.Update(save(folder / ("quantize_ops_benchmark_" + stamp + ".csv"), AsCsv(results)));
  if (flags.trace)
    status.Update(save(folder / ("quantize_ops_trace_" + stamp + ".json"), AsTrace(results)));
  if (!flags.html.empty()) status.Update(save(flags.html, AsHtml(results)));
  return status;
}

struct Measured {
  bench::Results results;
  absl::Status first_failure;
  // One device's rows are shown as they come.
  bool shown = false;
};

absl::Status Measure(DaemonFlags daemons, const BenchFlags& flags, std::ostream& table,
                     Measured& measured) {
  bench::Sweep sweep{.credentials = daemons.credentials,
                     .device = flags.device,
                     .samples = flags.iterations * kSamplesPerIteration,
                     .graph = !flags.no_graph,
                     .rotate = !flags.no_rotation,
                     .row_seconds = flags.row_seconds};
  QD_ASSIGN_OR_RETURN(sweep.cases, bench::Select(flags.selection));
  if (!flags.servers_file.empty()) {
    QD_ASSIGN_OR_RETURN(const auto listed, bench::ReadServersFile(flags.servers_file));
    daemons.servers.insert(daemons.servers.end(), listed.begin(), listed.end());
  }
  QD_ASSIGN_OR_RETURN(const Servers servers, Servers::Find(daemons));
  sweep.servers = servers.addresses;
  sweep.is_private = servers.private_daemon.has_value();

  int width = 8;
  for (const bench::Case& one : sweep.cases)
    width = std::max(width, static_cast<int>(one.name.size()));
  sweep.on_row = [&](const bench::DeviceRun& run, bool alone) {
    measured.shown = alone;
    if (alone) {
      table << (run.rows.size() == 1 ? TableHeader(run, width) : "")
            << TableLine(run.rows.back(), width) << std::flush;
    } else if (run.rows.size() == sweep.cases.size()) {
      std::cerr << "Measured " << absl::CHexEscape(run.Name()) << '\n';
    }
  };
  measured.results = sweep.Run(measured.first_failure);
  return absl::OkStatus();
}

absl::Status Conclude(const Measured& measured) {
  const bench::Results& results = measured.results;
  if (!results.failures.empty() &&
      (results.devices.size() + results.failures.size() > 1 || measured.first_failure.ok()))
    return absl::UnavailableError(
        absl::StrCat("failed daemons or devices: ", results.failures.size(), "; ",
                     results.failures[0].address, ": ", results.failures[0].error));
  if (!results.regressions.empty())
    return absl::FailedPreconditionError(
        absl::StrCat("rows that are slower than in the baseline: ", results.regressions.size()));
  QD_RETURN_IF_ERROR(measured.first_failure);
  // Rows that were read from files.
  for (const bench::DeviceRun& run : results.devices) {
    const auto failed = std::ranges::find(run.rows, 0.0, &bench::Row::seconds);
    if (failed != run.rows.end())
      return absl::InternalError(absl::StrCat(failed->kernel, " ", failed->Shape(), " failed on ",
                                              absl::CHexEscape(run.Name())));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunBench(const CommonFlags& common, const BenchFlags& flags) {
  if (flags.list) {
    std::cout << bench::Catalog();
    return absl::OkStatus();
  }
  if (std::isnan(flags.row_seconds)) return Invalid("--row-seconds must be a number");
  QD_RETURN_IF_ERROR(CheckInputsStay(common.daemons, flags));
  QD_RETURN_IF_ERROR(PrepareFolders(flags));
  std::optional<bench::Results> baseline;
  if (!flags.baseline.empty()) {
    QD_ASSIGN_OR_RETURN(baseline, About("--baseline", bench::Results::Read(flags.baseline)));
  }
  std::ostream& table = common.json ? std::cerr : std::cout;
  Measured measured;
  bench::Results& results = measured.results;
  std::vector<bench::Results> parts;
  for (const std::string& path : flags.merge) {
    QD_ASSIGN_OR_RETURN(parts.emplace_back(), bench::Results::Read(path));
  }
  results = bench::Results::Merge(std::move(parts));
  if (flags.merge.empty()) QD_RETURN_IF_ERROR(Measure(common.daemons, flags, table, measured));
  if (results.devices.empty() && results.failures.size() == 1 && flags.merge.empty())
    return measured.first_failure;

  // The rows that did arrive are worth keeping, whatever became of the rest.
  JudgeFleet(results);
  absl::Status status = baseline ? FindRegressions(*baseline, results) : absl::OkStatus();
  table << (measured.shown ? "" : AsTable(results)) << ListProblems(results);
  if (common.json) std::cout << results.AsJson();
  status.Update(Export(flags, results));
  status.Update(Conclude(measured));
  return status;
}

}  // namespace quantd
