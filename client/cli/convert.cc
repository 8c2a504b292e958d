// quantize, dequantize and cast: three ways to plan, and one way to carry a plan out.
#include <sys/resource.h>

#include <atomic>
#include <csignal>
#include <iostream>
#include <set>

#include "base/status_macros.h"
#include "client/checkpoint/cast_file.h"
#include "client/checkpoint/destination.h"
#include "client/checkpoint/planner.h"
#include "client/cli/commands.h"
#include "client/cli/hub.h"
#include "client/cli/progress.h"
#include "client/cli/summary.h"
#include "kernels/names.h"

namespace quantd {
namespace {

std::atomic<bool> interrupted = false;

// The first signal lets the job remove its partial output, and a second ends the process.
void CatchInterrupts() {
  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) { interrupted = true; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
  // Over a limit on file size, a write then fails like one to a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
}

// Every shard of the source and of the output is open at once.
void AllowManyFiles() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::vector<std::string> DataRoots(const Model& model, const Destination& destination) {
  std::set<std::string> roots = {destination.folder()};
  for (const auto& shard : model.shards)
    roots.insert(shard->file.path().parent_path().native() + ":ro");
  return {roots.begin(), roots.end()};
}

void Warn(std::string_view text) { std::cerr << "quantctl: warning: " << text << '\n'; }

absl::Status CarryOut(const CommonFlags& common, const ConvertFlags& flags, const Model& model,
                      Summary& summary) {
  const auto start = std::chrono::steady_clock::now();
  CatchInterrupts();
  QD_ASSIGN_OR_RETURN(const auto destination, Destination::Prepare(flags.destination, model,
                                                                   summary.plan, flags.overwrite));
  QD_ASSIGN_OR_RETURN(const Daemons daemons,
                      Daemons::Open(common.daemons, DataRoots(model, *destination)));
  ProgressBar bar(WorkBytes(summary.plan));
  QD_ASSIGN_OR_RETURN(
      summary.outcome,
      RunPlan(summary.plan, model, destination->folder(), daemons.client, [&](int64_t bytes) {
        bar.Add(bytes);
        return interrupted ? absl::CancelledError() : absl::OkStatus();
      }));
  QD_RETURN_IF_ERROR(destination->Publish());
  summary.devices = daemons.DescribeDevices();
  summary.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return absl::OkStatus();
}

absl::Status Convert(const CommonFlags& common, const ConvertFlags& flags,
                     const std::function<absl::StatusOr<Plan>(const Model&)>& make_plan) {
  AllowManyFiles();
  QD_ASSIGN_OR_RETURN(const std::filesystem::path source, ResolveSource(flags.source));
  QD_ASSIGN_OR_RETURN(const Model model, Model::Open(source));
  QD_ASSIGN_OR_RETURN(const Plan plan, make_plan(model));
  for (const std::string& warning : plan.warnings) Warn(warning);
  Summary summary{plan, flags.destination};
  if (!flags.dry_run) {
    const absl::Status status = CarryOut(common, flags, model, summary);
    if (!status.ok())
      return interrupted ? absl::CancelledError("interrupted; nothing was written") : status;
  }
  for (const std::string& name : summary.outcome.value_or(Outcome{}).nonfinite)
    Warn(absl::StrCat("tensor ", name, " holds a NaN or an infinity, and has NaN scales there"));
  std::cout << (common.json ? summary.AsJson() : summary.AsText());
  return flags.report.empty() ? absl::OkStatus() : ReplaceFile(flags.report, summary.AsJson());
}

}  // namespace

absl::Status RunQuantize(const CommonFlags& common, const ConvertFlags& flags) {
  QD_ASSIGN_OR_RETURN(const Format format, ParseCheckpointFormat(flags.format));
  return Convert(common, flags,
                 [&](const Model& model) { return PlanQuantize(model, format, flags.skip); });
}

absl::Status RunDequantize(const CommonFlags& common, const ConvertFlags& flags) {
  std::optional<DType> dtype;
  if (!flags.dtype.empty()) {
    QD_ASSIGN_OR_RETURN(dtype, ParseDType(flags.dtype));
  }
  return Convert(common, flags, [&](const Model& model) { return PlanDequantize(model, dtype); });
}

absl::Status RunCast(const CommonFlags& common, const ConvertFlags& flags) {
  QD_ASSIGN_OR_RETURN(const Format format, ParseFormat(flags.format));
  Orientation orientation =
      flags.orientation == "both" ? Orientation::kBoth : Orientation::kRowwise;
  if (flags.orientation == "transposed") orientation = Orientation::kTransposed;
  const CastOptions options{.swizzled = flags.scale_layout == "swizzled",
                            .stochastic_seed = flags.stochastic_seed};
  return Convert(common, flags,
                 [&](const Model& model) { return PlanCast(model, format, orientation, options); });
}

}  // namespace quantd
