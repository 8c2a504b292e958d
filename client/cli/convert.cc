// quantize, dequantize and cast: three ways to plan, and one way to carry a plan out.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <iostream>
#include <set>

#include "base/hash.h"
#include "base/printable.h"
#include "base/source_fault.h"
#include "client/checkpoint/output/store_output.h"
#include "client/checkpoint/steps/cast_file.h"
#include "client/checkpoint/steps/fingerprint.h"
#include "client/checkpoint/quantize/planner.h"
#include "client/checkpoint/calibration/statistics.h"
#include "client/checkpoint/output/folder_output.h"
#include "client/cli/commands.h"
#include "client/checkpoint/calibration/worker.h"
#include "client/cli/progress.h"
#include "client/checkpoint/job/source.h"
#include "client/checkpoint/job/summary.h"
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

// `too_lossy` names the tensors that have been measured and must be kept.
using Planner =
    std::function<absl::StatusOr<Plan>(const Model&, const std::set<std::string>& too_lossy)>;

Client::Progress Showing(ProgressBar& bar) {
  return [&bar](int64_t bytes) {
    bar.Add(bytes);
    return interrupted ? absl::CancelledError() : absl::OkStatus();
  };
}

absl::StatusOr<std::set<std::string>> FindTooLossy(const Plan& plan, const Client& client,
                                                   double min_sqnr, bool json_progress) {
  Plan casts = plan;
  std::erase_if(casts.steps, [](const Step& step) { return !step.Quantizes(); });
  ProgressBar bar(WorkBytes(casts.steps), json_progress);
  QD_ASSIGN_OR_RETURN(const std::vector<CastError> errors,
                      Pipeline(casts, client, Showing(bar)).Measure());
  std::set<std::string> names;
  for (size_t i = 0; i < errors.size(); ++i) {
    if (errors[i].SqnrDb() < min_sqnr) names.insert(casts.steps[i].name);
  }
  return names;
}

// Opens the daemons, and settles what only they can measure of the plan.
absl::StatusOr<Daemons> Begin(const CommonFlags& common, const ConvertFlags& flags,
                              const Model& model, const Planner& planner,
                              std::vector<std::string> roots, Summary& summary) {
  std::ranges::move(ReadOnlyRoots(summary.plan), std::back_inserter(roots));
  QD_ASSIGN_OR_RETURN(Daemons daemons, Daemons::Open(common.daemons, roots));
  summary.devices = daemons.DescribeDevices();
  if (flags.min_sqnr) {
    QD_ASSIGN_OR_RETURN(const auto too_lossy, FindTooLossy(summary.plan, daemons.client,
                                                           *flags.min_sqnr, common.json_progress));
    const std::vector<std::string> given = summary.plan.warnings;
    QD_ASSIGN_OR_RETURN(summary.plan, planner(model, too_lossy));
    for (const std::string& warning : summary.plan.warnings) {
      if (std::ranges::count(given, warning) == 0) Warn(warning);
    }
  }
  return daemons;
}

absl::Status Write(const CommonFlags& common, const ConvertFlags& flags, const Model& model,
                   const Planner& planner, Destination& destination, Summary& summary) {
  QD_ASSIGN_OR_RETURN(const Daemons daemons, Begin(common, flags, model, planner,
                                                   {destination.workspace().folder()}, summary));
  Runner runner(summary.plan, model, destination);
  ProgressBar bar(runner.WorkLeft(), common.json_progress);
  QD_ASSIGN_OR_RETURN(summary.outcome, runner.Run(daemons.client, Showing(bar)));
  return absl::OkStatus();
}

Destination::Options OptionsOf(const ConvertFlags& flags, const Summary& summary) {
  return {flags.overwrite, summary.part,
          Digest(absl::StrCat(Fingerprints(summary.plan).whole, " ", flags.min_sqnr.value_or(0)))};
}

// A part that is run again, or twice at once, may find that the others have finished the job.
absl::Status DoneByOthers(Summary& summary) {
  summary.outcome = {.results = decltype(Outcome::results)(summary.plan.steps.size()),
                     .complete = true};
  return absl::OkStatus();
}

absl::Status Resumable(const absl::Status& status) {
  const absl::Status longer(
      status.code(),
      absl::StrCat(status.message(), absl::IsInvalidArgument(status)
                                         ? "; the finished files are kept for a rerun"
                                         : "; the same command resumes from the finished files"));
  return IsInLines(status) ? InLines(longer) : longer;
}

absl::Status WriteToBucket(const CommonFlags& common, const ConvertFlags& flags, const Model& model,
                           const Planner& planner, Summary& summary) {
  QD_ASSIGN_OR_RETURN(BucketJob job,
                      BucketJob::Prepare(flags.destination, model, summary.plan.is_folder,
                                         OptionsOf(flags, summary)));
  if (job.published()) return DoneByOthers(summary);
  QD_ASSIGN_OR_RETURN(const Daemons daemons, Begin(common, flags, model, planner, {}, summary));
  QD_ASSIGN_OR_RETURN(const int64_t work, job.Start(summary.plan));
  ProgressBar bar(work, common.json_progress);
  const absl::StatusOr<Outcome> outcome = job.Run(daemons.client, Showing(bar));
  if (interrupted && !outcome.ok()) return Resumable(absl::CancelledError("interrupted"));
  if (!outcome.ok())
    return IsSourceFault(outcome.status()) ? outcome.status() : Resumable(outcome.status());
  summary.outcome = *outcome;
  return absl::OkStatus();
}

absl::Status WriteLocally(const CommonFlags& common, const ConvertFlags& flags, const Model& model,
                          const Planner& planner, Summary& summary) {
  QD_ASSIGN_OR_RETURN(
      const auto destination,
      Destination::Prepare(flags.destination, model, summary.plan, OptionsOf(flags, summary)));
  absl::Status status = destination->PublishedByAPart()
                            ? absl::AlreadyExistsError("")
                            : Write(common, flags, model, planner, *destination, summary);
  if (destination->discarded())
    Warn("discarded the finished files of a job with another source or other options");
  if (status.ok()) return status;
  if (interrupted) status = absl::CancelledError("interrupted");
  const bool kept = destination->Abandon(!IsSourceFault(status));
  if (destination->PublishedByAPart()) return DoneByOthers(summary);
  return kept ? Resumable(status) : status;
}

// The refusals of a destination that do not depend on the job's bytes.
absl::Status CheckDestination(const ConvertFlags& flags, const Model& model,
                              const Summary& summary) {
  if (!IsBucketAddress(flags.destination))
    return Destination::Check(flags.destination, model, summary.plan, flags.overwrite);
  return BucketJob::Prepare(flags.destination, model, summary.plan.is_folder,
                            OptionsOf(flags, summary))
      .status();
}

absl::Status Convert(const CommonFlags& common, const ConvertFlags& flags, const Planner& planner,
                     const std::optional<Target>& target = std::nullopt) {
  const bool to_bucket = IsBucketAddress(flags.destination);
  if (!to_bucket) QD_RETURN_IF_ERROR(CheckIsPath(flags.destination));
  QD_ASSIGN_OR_RETURN(const Model model, OpenSource(flags.source, flags.revision));
  if (!flags.report.empty())
    QD_RETURN_IF_ERROR(CheckReportPath(flags.report, model, flags.destination));
  Summary summary{.destination = flags.destination, .hub = model.hub, .target = target};
  if (!flags.shard.empty()) {
    QD_ASSIGN_OR_RETURN(summary.part, JobPart::Parse(flags.shard));
  }
  const Planner sized = [&](const Model& source, const std::set<std::string>& too_lossy) {
    absl::StatusOr<Plan> plan = planner(source, too_lossy);
    if (plan.ok()) plan->max_file_bytes = flags.max_file_bytes;
    return plan;
  };
  QD_ASSIGN_OR_RETURN(summary.plan, sized(model, {}));
  for (const std::string& warning : summary.plan.warnings) Warn(warning);
  if (!flags.dry_run) {
    const auto start = std::chrono::steady_clock::now();
    CatchInterrupts();
    QD_RETURN_IF_ERROR(
        (to_bucket ? WriteToBucket : WriteLocally)(common, flags, model, sized, summary));
    summary.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  } else if (const absl::Status status = CheckDestination(flags, model, summary); !status.ok()) {
    Warn(absl::StrCat("a real run would be refused: ", status.message()));
  }
  for (const std::string& name : summary.Nonfinite())
    Warn(absl::StrCat("tensor ", name, " holds a NaN or an infinity, and has NaN scales there"));
  summary.WarnOfOverflows();
  std::cout << (common.json ? summary.AsJson() : summary.AsText());
  // The part that published the output has written the whole report.
  const bool reported = summary.outcome && summary.outcome->complete && !summary.outcome->published;
  return flags.report.empty() || reported ? absl::OkStatus()
                                          : WriteNamedFile(flags.report, summary.AsJson());
}

}  // namespace

absl::Status RunQuantize(const CommonFlags& common, const ConvertFlags& flags) {
  if (std::isnan(flags.min_sqnr.value_or(0))) return Invalid("--min-sqnr must be a number");
  Request request{.skip = flags.skip,
                  .command = absl::StrCat("quantctl quantize ", Quoted(flags.source), " ",
                                          Quoted(flags.destination))};
  if (!flags.statistics.empty())
    absl::StrAppend(&request.command, " --statistics ", Quoted(flags.statistics));
  if (flags.calibrate) request.command += " --calibrate";
  if (!flags.run.text.empty())
    absl::StrAppend(&request.command, " --text ", Quoted(flags.run.text));
  if (!flags.revision.empty())
    absl::StrAppend(&request.command, " --revision ", Quoted(flags.revision));
  if (flags.min_sqnr) absl::StrAppend(&request.command, " --min-sqnr ", *flags.min_sqnr);
  QD_ASSIGN_OR_RETURN(request.target, Target::Parse(flags.target));
  QD_ASSIGN_OR_RETURN(request.audience.loaders, ParseLoaders(flags.audience.loaders));
  request.audience.ranks = flags.audience.ranks;
  std::optional<Statistics> statistics;
  std::unique_ptr<TemporaryFolder> folder;
  const Planner planner = [&](const Model& model, const auto& too_lossy) -> absl::StatusOr<Plan> {
    std::string path = flags.statistics;
    if (flags.calibrate && !flags.dry_run && !statistics) {
      // What would be refused is, before the model is run.
      QD_ASSIGN_OR_RETURN(const Plan plan, PlanQuantize(model, request));
      if (!IsBucketAddress(flags.destination))
        QD_RETURN_IF_ERROR(Destination::Check(flags.destination, model, plan, flags.overwrite));
      QD_ASSIGN_OR_RETURN(folder, TemporaryFolder::Create());
      path = folder->path() / "statistics.safetensors";
      QD_RETURN_IF_ERROR(Calibrate(common, flags.run, model, path).status());
    }
    if (!path.empty() && !statistics) {
      QD_ASSIGN_OR_RETURN(Model file, OpenSource(path));
      QD_ASSIGN_OR_RETURN(statistics, Statistics::Open(std::move(file), model));
      request.statistics = &*statistics;
    }
    request.too_lossy = too_lossy;
    return PlanQuantize(model, request);
  };
  return Convert(common, flags, planner, request.target);
}

absl::Status RunDequantize(const CommonFlags& common, const ConvertFlags& flags) {
  std::optional<DType> dtype;
  if (!flags.dtype.empty()) {
    QD_ASSIGN_OR_RETURN(dtype, ParseDType(flags.dtype));
  }
  return Convert(common, flags, [&](const Model& model, const auto& /*too_lossy*/) {
    return PlanDequantize(model, dtype);
  });
}

absl::Status RunCast(const CommonFlags& common, const ConvertFlags& flags) {
  QD_ASSIGN_OR_RETURN(const Format format, ParseFormat(flags.target.format));
  Orientation orientation =
      flags.orientation == "both" ? Orientation::kBoth : Orientation::kRowwise;
  if (flags.orientation == "transposed") orientation = Orientation::kTransposed;
  const CastOptions options{.swizzled = flags.scale_layout == "swizzled",
                            .stochastic_seed = flags.stochastic_seed};
  return Convert(common, flags, [&](const Model& model, const auto& /*too_lossy*/) {
    return PlanCast(model, format, orientation, options);
  });
}

}  // namespace quantd
