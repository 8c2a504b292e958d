#include <algorithm>
#include <cerrno>
#include <cmath>
#include <filesystem>
#include <iostream>

#include "absl/time/clock.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "client/bench/changes.h"
#include "client/bench/findings.h"
#include "client/bench/history.h"
#include "client/bench/judge.h"
#include "client/bench/regressions.h"
#include "client/bench/report.h"
#include "client/bench/roll_call.h"
#include "client/bench/stored.h"
#include "client/bench/sweep.h"
#include "client/cli/commands.h"
#include "client/cli/progress.h"
#include "client/cli/signals.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;
using bench::Finding;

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

absl::Status CheckInputsStay(const DaemonFlags& daemons, const BenchFlags& flags,
                             const std::vector<fs::path>& history) {
  std::vector<NamedLocation> inputs = daemons.Files();
  inputs.push_back({"--baseline", flags.baseline});
  inputs.push_back({"--servers-file", flags.servers_file});
  for (const std::string& path : flags.merge) inputs.push_back({"--merge", path});
  for (const fs::path& path : history) inputs.push_back({"--history", path});
  return CheckApart(inputs, std::array{NamedLocation{"--html", flags.html}});
}

absl::Status Export(const BenchFlags& flags, const bench::Results& results,
                    const bench::Timeline& timeline, const std::optional<bench::History>& history) {
  const std::string stamp = absl::FormatTime("%Y%m%d_%H%M%S", absl::Now(), absl::LocalTimeZone());
  const auto save = [&](const fs::path& path, const std::string& content) {
    QD_RETURN_IF_ERROR(ReplaceFile(path, content));
    std::cerr << "Wrote " << path.native() << '\n';
    return absl::OkStatus();
  };
  const fs::path folder = flags.output_dir;
  absl::Status status;
  if (history) status.Update(save(history->path(), AsJson(results)));
  if (flags.export_csv)
    status.Update(save(folder / ("quantize_ops_benchmark_" + stamp + ".csv"), AsCsv(results)));
  if (flags.trace)
    status.Update(save(folder / ("quantize_ops_trace_" + stamp + ".json"), AsTrace(results)));
  if (!flags.html.empty()) status.Update(save(flags.html, AsHtml(results, timeline)));
  return status;
}

struct Measured {
  bench::Results results;
  absl::Status first_failure;
  // One device's rows are shown as they come.
  bool shown = false;
};

bool IsListOfGpus(std::string_view devices) {
  return !devices.empty() && devices != "auto" && devices != "all" && !devices.starts_with("cpu");
}

// `measured` has its run already.
absl::Status Measure(DaemonFlags daemons, const BenchFlags& flags, std::ostream& table,
                     Measured& measured) {
  bench::Sweep sweep{.credentials = daemons.credentials,
                     .device = flags.device,
                     .samples = flags.iterations * kSamplesPerIteration,
                     .graph = !flags.no_graph,
                     .rotate = !flags.no_rotation,
                     .row_seconds = flags.row_seconds,
                     .run = measured.results.runs[0],
                     .interrupted = [] { return CaughtSignal() != 0; }};
  sweep.run.whole_hosts = flags.device.empty() && !IsListOfGpus(daemons.devices);
  QD_ASSIGN_OR_RETURN(sweep.cases, bench::Select(flags.selection));
  if (!flags.servers_file.empty()) {
    QD_ASSIGN_OR_RETURN(const auto listed, bench::ReadServersFile(flags.servers_file));
    daemons.servers.insert(daemons.servers.end(), listed.begin(), listed.end());
  }
  CatchInterrupts();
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
      std::cerr << "Measured " << Printable(run.place.Name()) << '\n';
    }
  };
  measured.results = sweep.Run(measured.first_failure);
  return absl::OkStatus();
}

bool FailsOn(const BenchFlags& flags, Finding::Kind kind) {
  const auto named = [&](std::string_view word) {
    return std::ranges::count(flags.fail_on, word) > 0;
  };
  if (kind == Finding::kFailed) return !named("none");
  if (flags.fail_on.empty()) return kind == Finding::kMissing || kind == Finding::kRegressed;
  return named(Finding::kNames[kind]) || (kind == Finding::kRegressed && named("slow"));
}

absl::Status Conclude(const BenchFlags& flags, const Measured& measured) {
  const bench::Results& results = measured.results;
  if (CaughtSignal() != 0 && results.IsPartial())
    return absl::CancelledError("interrupted; the results have the rows that were finished");
  if (results.IsPartial() && FailsOn(flags, Finding::kFailed))
    return absl::FailedPreconditionError("these are the results of a sweep that was interrupted");
  std::vector<Finding> failing = results.findings;
  std::erase_if(failing, [&](const Finding& one) {
    return !FailsOn(flags, one.kind) && !(one.regressed && FailsOn(flags, Finding::kRegressed));
  });
  if (failing.empty()) return absl::OkStatus();
  // The cause says more than a count, and may be a mistake in the command.
  if (!measured.first_failure.ok() &&
      (results.failures.empty() || results.devices.size() + results.failures.size() == 1))
    return measured.first_failure;
  return absl::FailedPreconditionError(absl::StrCat("needs attention: ", CountFindings(failing)));
}

// One device that was only timed has nothing to be judged by, and needs no word on that.
bool NeedsConclusion(const BenchFlags& flags, const bench::Results& results) {
  return results.devices.size() != 1 || results.devices[0].verdict != bench::Verdict::kAlone ||
         !flags.fail_on.empty() || !flags.baseline.empty() || !flags.history.empty() ||
         !results.failures.empty() || results.findings.size() > 1;
}

absl::Status Compare(const CommonFlags& common, const BenchFlags& flags) {
  QD_ASSIGN_OR_RETURN(const bench::Results before, bench::ReadResults(flags.compare[0]));
  QD_ASSIGN_OR_RETURN(const bench::Results after, bench::ReadResults(flags.compare[1]));
  QD_ASSIGN_OR_RETURN(const auto changes,
                      About("--compare", bench::Changes::Between(before, after)));
  std::cout << (common.json ? changes.AsJson() : changes.AsTable());
  // A change is an answer, and no failure unless the user says so.
  if (flags.fail_on.empty()) return absl::OkStatus();
  if (!changes.left_out.empty() && FailsOn(flags, Finding::kMissing))
    return absl::FailedPreconditionError(
        absl::StrCat("devices with no new figures: ", changes.left_out.size()));
  for (const bench::Changes::Kernel& kernel : changes.kernels) {
    const std::string& verdict = kernel.verdict;
    if (((verdict == "slower" || verdict == "mixed") && FailsOn(flags, Finding::kRegressed)) ||
        (verdict == "inconclusive" && FailsOn(flags, Finding::kInconclusive)) ||
        (verdict == "only old" && FailsOn(flags, Finding::kMissing)))
      return absl::FailedPreconditionError(
          absl::StrCat(kernel.name, " on ", kernel.model, ": ", verdict));
  }
  return absl::OkStatus();
}

absl::StatusOr<bench::Results> ReadMerged(const std::vector<std::string>& paths) {
  std::vector<bench::Results> parts;
  for (const std::string& path : paths) {
    QD_ASSIGN_OR_RETURN(parts.emplace_back(), bench::ReadResults(path));
  }
  bench::Results merged = bench::Results::Merge(std::move(parts));
  if (merged.runs.empty()) return Invalid("--merge: the files have no run");
  return merged;
}

// Whatever can be refused is refused before anything is measured.
absl::Status SweepAndReport(const CommonFlags& common, const BenchFlags& flags) {
  Measured measured{.results = {.runs = {bench::Run::StartingNow()}}};
  bench::Results& results = measured.results;
  QD_RETURN_IF_ERROR(CheckInputsStay(common.daemons, flags, {}));
  if (!flags.merge.empty()) {
    QD_ASSIGN_OR_RETURN(results, ReadMerged(flags.merge));
  }
  std::optional<bench::History> history;
  bench::Results past, given;
  if (!flags.history.empty()) {
    QD_ASSIGN_OR_RETURN(history,
                        About("--history", bench::History::Open(flags.history, results.runs)));
    QD_RETURN_IF_ERROR(CheckInputsStay(common.daemons, flags, history->earlier()));
    QD_ASSIGN_OR_RETURN(past, About("--history", history->Read()));
  }
  if (!flags.baseline.empty()) {
    QD_ASSIGN_OR_RETURN(given, About("--baseline", bench::ReadResults(flags.baseline)));
  }
  const bench::Results& baseline = flags.baseline.empty() ? past : given;
  QD_RETURN_IF_ERROR(PrepareFolders(flags));

  std::ostream& table = common.json ? std::cerr : std::cout;
  if (flags.merge.empty()) QD_RETURN_IF_ERROR(Measure(common.daemons, flags, table, measured));
  if (results.devices.empty() && results.failures.size() == 1 && flags.merge.empty() &&
      baseline.runs.empty())
    return measured.first_failure;

  // The rows that did arrive are worth keeping, whatever became of the rest.
  std::vector<Finding> absent = CallRoll(baseline, results);
  JudgeFleet(results);
  const bool comparable = baseline.runs.empty() || FindRegressions(baseline, results);
  if (!comparable && flags.baseline.empty())
    Warn("the history has no row of the same kernel, shape and model, so none can have regressed");
  const bench::Timeline timeline(history ? past : given, results);
  results.findings = ListFindings(results, timeline, std::move(absent));
  absl::Status status = Export(flags, results, timeline, history);
  if (common.json) std::cout << AsJson(results) << std::flush;
  table << (measured.shown ? "" : AsTable(results))
        << (NeedsConclusion(flags, results) ? AsConclusion(results) : "") << std::flush;
  const absl::Status outcome = Conclude(flags, measured);
  // A host that serves from its CPU has lost its cards, and the baseline is not at fault.
  if (!comparable && !flags.baseline.empty() && outcome.ok())
    status.Update(
        Invalid("the baseline has no row of the same kernel, shape and model as a device that was "
                "not busy"));
  status.Update(outcome);
  return status;
}

}  // namespace

absl::Status RunBench(const CommonFlags& common, const BenchFlags& flags) {
  if (flags.list) {
    std::cout << bench::Catalog();
    return absl::OkStatus();
  }
  if (std::isnan(flags.row_seconds)) return Invalid("--row-seconds must be a number");
  if (flags.fail_on.size() > 1 && std::ranges::count(flags.fail_on, "none") > 0)
    return Invalid("--fail-on none cannot go with anything else");
  return flags.compare.empty() ? SweepAndReport(common, flags) : Compare(common, flags);
}

}  // namespace quantd
