// quantize, dequantize and cast: three ways to plan, and one way to carry a plan out.

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <set>

#include "base/source_fault.h"
#include "base/status_macros.h"
#include "client/checkpoint/calibration/worker.h"
#include "client/checkpoint/job/commands.h"
#include "client/checkpoint/job/job_statistics.h"
#include "client/checkpoint/job/journal.h"
#include "client/checkpoint/job/sizing.h"
#include "client/checkpoint/job/summary.h"
#include "client/checkpoint/quantize/card.h"
#include "client/checkpoint/quantize/planner.h"
#include "client/checkpoint/steps/cast_file.h"
#include "client/checkpoint/steps/unquantized.h"
#include "kernels/names.h"
#include "proto/job_spec.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

// A job is too long to lose its report to a slip in a path.
absl::Status CheckReportPath(const std::string& path) {
  QD_ASSIGN_OR_RETURN(const Location report, Location::ParsePath(path));
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return ErrnoStatus(EISDIR, path);
  // A file is replaced by a new one in its folder, and anything else is written in place.
  const bool in_place =
      fs::exists(path, ignored) && !fs::is_regular_file(fs::symlink_status(path, ignored));
  const fs::path written = in_place ? fs::path(path) : report.path().parent_path();
  if (!in_place && !fs::is_directory(fs::absolute(path).parent_path(), ignored))
    return ErrnoStatus(ENOENT, path);
  return access(written.c_str(), W_OK) == 0 ? absl::OkStatus() : ErrnoStatus(errno, path);
}

// The stages that the three share, in their order.
class Conversion {
 public:
  template <class Spec>
  Conversion(const Spec& spec, JobContext& job)
      : job_(job),
        source_{"the source", spec.source(), spec.revision(), /*headers_only=*/spec.dry_run()},
        overwrite_(spec.overwrite()),
        dry_run_(spec.dry_run()),
        summary_{.destination = spec.destination()} {
    if constexpr (requires { spec.shard(); })
      shard_ = spec.shard(), file_size_ = spec.max_file_bytes();
    if constexpr (requires { spec.report(); }) {
      report_ = spec.report(), text_ = spec.text(), errors_ = spec.errors();
      writes_errors_ = Sizing::WritesErrors(spec);
      source_.headers_only &= !writes_errors_;
    }
  }

  // `is_folder` is what the output will be, if the source is a model on the Hub.
  absl::StatusOr<Model*> Open(bool is_folder) {
    if (!shard_.empty()) {
      QD_ASSIGN_OR_RETURN(summary_.part, JobPart::Parse(shard_));
    }
    if (!file_size_.empty()) {
      QD_ASSIGN_OR_RETURN(max_file_bytes_, ParseSize("--max-file-bytes", file_size_));
    }
    QD_RETURN_IF_ERROR(job_.WillWrite({{"the output", summary_.destination},
                                       {"--report", report_},
                                       {"--errors", writes_errors_ ? errors_ : ""}}));
    if (!report_.empty()) QD_RETURN_IF_ERROR(CheckReportPath(report_));
    source_.before_fetch = [&]() -> absl::Status {
      QD_RETURN_IF_ERROR(job_.resources.check_daemons());
      // What --overwrite may replace depends on the model's files.
      return overwrite_ ? absl::OkStatus() : CheckOutput({}, is_folder);
    };
    source_.weights_only = !is_folder;
    QD_ASSIGN_OR_RETURN(model_, job_.OpenModel(source_));
    job_.LeaveOutInputs({{"--text", text_}, {"--errors", errors_}}, model_);
    summary_.source = &model_;
    BeginStage(job_.observer, v1::JobStage::KIND_CHECK);
    return &model_;
  }

  // Takes a plan, which a later one may replace, and gives those of its warnings that are new.
  void Take(Plan plan) {
    plan.max_file_bytes = max_file_bytes_;
    for (const std::string& warning : plan.warnings) {
      if (warned_.insert(warning).second) job_.observer.OnWarning(warning);
    }
    summary_.plan = std::move(plan);
  }

  // Takes the first plan, and refuses a destination that could not hold it.
  absl::Status Check(Plan plan) {
    Take(std::move(plan));
    const Manifest outline = Manifest::Outline(summary_.plan, model_);
    for (const Manifest::Entry& entry : outline.others) {
      if (entry.copied) summary_.copied.push_back(entry.name);
    }
    const absl::Status status = CheckOutput(outline, summary_.plan.is_folder);
    if (!dry_run_ || status.ok()) return status;
    job_.observer.OnWarning(absl::StrCat("a real run would be refused: ", status.message()));
    return absl::OkStatus();
  }

  // `last_check` runs once the daemons are ready, before any weight is written.
  absl::StatusOr<Report> Finish(const std::function<absl::Status()>& last_check = absl::OkStatus) {
    if (!dry_run_) {
      Resources resources = job_.resources;
      resources.connect = [&](const std::vector<std::string>& roots) {
        auto client = job_.resources.connect(roots);
        const absl::Status status = client.ok() ? last_check() : client.status();
        return status.ok() ? client : status;
      };
      QD_RETURN_IF_ERROR(GoOn(job_.observer));
      const auto start = std::chrono::steady_clock::now();
      const auto seconds = [&] {
        return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      };
      const auto once_published = [&](const Written& written) {
        Summary summary = summary_;
        summary.written = written;
        summary.written->complete = summary.written->published = true;
        summary.seconds = seconds();
        summary.WarnOfResults();
        return Report{summary.AsJson(), summary.AsText()};
      };
      // Parts share their files, and know their own output when they are run again.
      const std::optional<Milestones> milestones =
          summary_.part ? std::nullopt
                        : job_.journal.Follow(*output_, summary_.destination,
                                              summary_.plan.is_folder, once_published, report_);
      QD_ASSIGN_OR_RETURN(summary_.written,
                          WritePlan(summary_.plan, model_, summary_.part, *output_, resources,
                                    job_.observer, milestones));
      summary_.seconds = seconds();
    }
    for (const std::string& warning : summary_.WarnOfResults()) job_.observer.OnWarning(warning);
    Report report{summary_.AsJson(), summary_.AsText()};
    // The run that published the output has written the whole report.
    const bool reported = summary_.written && summary_.written->complete &&
                          !summary_.written->published && summary_.part;
    if (!report_.empty() && !reported) report.status = WriteReport(report_, report);
    return report;
  }

  Summary& summary() { return summary_; }
  Output& output() { return *output_; }
  int64_t max_file_bytes() const { return max_file_bytes_; }
  bool writes_errors() const { return writes_errors_; }

 private:
  absl::Status CheckOutput(const Manifest& outline, bool is_folder) {
    QD_ASSIGN_OR_RETURN(output_, job_.OpenOutput(summary_.destination, is_folder, overwrite_,
                                                 summary_.part.has_value()));
    return output_->Check(outline);
  }

  JobContext& job_;
  JobContext::Source source_;
  const bool overwrite_, dry_run_;
  std::string shard_, file_size_, report_, text_, errors_;
  bool writes_errors_ = false;
  int64_t max_file_bytes_ = 0;
  Model model_;
  std::unique_ptr<Output> output_;
  std::set<std::string> warned_;
  Summary summary_;
};

absl::StatusOr<std::set<std::string>> FindTooLossy(Plan plan, double min_sqnr,
                                                   const JobContext& job) {
  std::erase_if(plan.steps, [](const Step& step) { return !step.Quantizes(); });
  QD_ASSIGN_OR_RETURN(const std::vector<CastError> errors, job.Measure(plan));
  std::set<std::string> names;
  for (size_t i = 0; i < errors.size(); ++i) {
    if (errors[i].SqnrDb() < min_sqnr) names.insert(plan.steps[i].name);
  }
  return names;
}

// Plans again, with the statistics that --calibrate gave and the errors that --min-sqnr asks for.
absl::StatusOr<Report> Replan(const v1::QuantizeSpec& spec, const Model& model,
                              const Target& target, const Statistics* statistics,
                              Conversion& conversion, const JobContext& job) {
  Evidence evidence{.statistics = statistics};
  if (spec.has_min_sqnr()) {
    QD_ASSIGN_OR_RETURN(Plan plan, PlanQuantize(model, target, evidence));
    QD_ASSIGN_OR_RETURN(evidence.too_lossy, FindTooLossy(std::move(plan), spec.min_sqnr(), job));
  }
  BeginStage(job.observer, v1::JobStage::KIND_PLAN);
  QD_ASSIGN_OR_RETURN(Plan plan, PlanQuantize(model, target, evidence));
  conversion.Take(std::move(plan));
  return conversion.Finish();
}

absl::StatusOr<Report> CalibrateAndFinish(const v1::QuantizeSpec& spec, const Model& model,
                                          const Target& target, Conversion& conversion,
                                          const JobContext& job) {
  QD_ASSIGN_OR_RETURN(const Gathered gathered,
                      GatherStatistics(spec, model, conversion.output(), job));
  conversion.summary().calibration = gathered.statistics.Origin();
  conversion.summary().calibration["resumed"] = gathered.resumed;
  absl::StatusOr<Report> report =
      Replan(spec, model, target, &gathered.statistics, conversion, job);
  if (IsSourceFault(report.status())) conversion.output().DropStatistics();
  return report;
}

absl::StatusOr<Report> FitAndFinish(const v1::QuantizeSpec& spec, const Model& model, Target target,
                                    Conversion& conversion, const JobContext& job) {
  QD_ASSIGN_OR_RETURN(Sizing sizing, Sizing::Open(spec, model, job, conversion.writes_errors()));
  const auto plan_to_fit = [&](bool headers_only) -> absl::StatusOr<Plan> {
    QD_ASSIGN_OR_RETURN(Fit fit,
                        FitToSize(model, target, sizing.table(), conversion.max_file_bytes()));
    target.chosen = fit.chosen;
    QD_ASSIGN_OR_RETURN(
        Plan plan, PlanQuantize(model, target,
                                {.statistics = sizing.statistics(), .headers_only = headers_only}));
    plan.max_file_bytes = conversion.max_file_bytes();
    if (plan.FileBytes() > fit.limit)
      return absl::InternalError("the plan has grown past --size since its schemes were chosen");
    plan.warnings.insert(plan.warnings.end(), fit.warnings.begin(), fit.warnings.end());
    conversion.summary().fit = std::move(fit);
    conversion.summary().calibration = sizing.origin();
    return plan;
  };
  // The first plan refuses a size or a destination before any work, and may be a guess.
  QD_ASSIGN_OR_RETURN(Plan plan, plan_to_fit(/*headers_only=*/true));
  const bool is_last = spec.dry_run() && !conversion.writes_errors();
  if (!is_last) plan.warnings.clear();
  QD_RETURN_IF_ERROR(conversion.Check(std::move(plan)));
  if (is_last) return conversion.Finish();
  const auto finish = [&]() -> absl::StatusOr<Report> {
    QD_RETURN_IF_ERROR(sizing.Complete(conversion.output()));
    BeginStage(job.observer, v1::JobStage::KIND_PLAN);
    QD_ASSIGN_OR_RETURN(Plan last, plan_to_fit(spec.dry_run()));
    conversion.Take(std::move(last));
    return conversion.Finish();
  };
  absl::StatusOr<Report> report = finish();
  if (IsSourceFault(report.status()) && !spec.dry_run()) conversion.output().DropStatistics();
  return report;
}

}  // namespace

absl::StatusOr<Report> Run(const v1::QuantizeSpec& spec, JobContext& job) {
  QD_ASSIGN_OR_RETURN(const Target asked, Target::Parse(spec));
  Conversion conversion(spec, job);
  QD_ASSIGN_OR_RETURN(Model* const model, conversion.Open(/*is_folder=*/true));
  QD_ASSIGN_OR_RETURN(const Target target, TargetFor(*model, asked));
  Summary& summary = conversion.summary();
  summary.target = &target;
  QD_RETURN_IF_ERROR(job.WillReadText(job.RunOf(spec)));
  if (target.size) return FitAndFinish(spec, *model, target, conversion, job);
  std::optional<Statistics> statistics;
  if (spec.has_statistics()) {
    QD_ASSIGN_OR_RETURN(statistics, OpenStatistics(spec.statistics(), *model, job));
    summary.calibration = statistics->Origin();
    if (statistics->version() == 1)
      job.observer.OnWarning(spec.statistics() +
                             " is of version 1, which knows its model only by samples of the "
                             "weights; calibrate again to have every weight checked");
  }
  const Evidence evidence{.statistics = statistics ? &*statistics : nullptr,
                          .headers_only = spec.dry_run() || spec.calibrate()};
  QD_ASSIGN_OR_RETURN(Plan plan, PlanQuantize(*model, target, evidence));
  QD_RETURN_IF_ERROR(conversion.Check(std::move(plan)));
  if (spec.dry_run()) return conversion.Finish();
  if (spec.calibrate()) return CalibrateAndFinish(spec, *model, target, conversion, job);
  if (statistics) {
    // --min-sqnr reads every weight anyway, and may then give the parts other files.
    const WeightsCheck check(*statistics, *model, summary.plan,
                             spec.has_min_sqnr() ? std::nullopt : summary.part, job.observer);
    // With --overwrite, to begin may be to take another job's place. A part would leave a folder.
    if (!spec.has_min_sqnr() && !summary.part && !spec.overwrite())
      return conversion.Finish([&] { return check.Wait(); });
    QD_RETURN_IF_ERROR(check.Wait());
  }
  return spec.has_min_sqnr() ? Replan(spec, *model, target, evidence.statistics, conversion, job)
                             : conversion.Finish();
}

absl::StatusOr<Report> Run(const v1::DequantizeSpec& spec, JobContext& job) {
  std::optional<DType> dtype;
  if (spec.has_dtype()) {
    QD_ASSIGN_OR_RETURN(dtype, ParseDType(spec.dtype()));
  }
  Conversion conversion(spec, job);
  QD_ASSIGN_OR_RETURN(const Model* const model, conversion.Open(/*is_folder=*/true));
  QD_ASSIGN_OR_RETURN(Plan plan, PlanDequantize(*model, dtype));
  if (plan.is_folder) {
    QD_ASSIGN_OR_RETURN(plan.model_card, DequantizedCard(*model, plan));
  }
  QD_RETURN_IF_ERROR(conversion.Check(std::move(plan)));
  return conversion.Finish();
}

absl::StatusOr<Report> Run(const v1::CastSpec& spec, JobContext& job) {
  QD_ASSIGN_OR_RETURN(const Format format, ParseFormat(spec.format()));
  const std::map<std::string, Orientation> orientations = {{"", Orientation::kRowwise},
                                                           {"rowwise", Orientation::kRowwise},
                                                           {"transposed", Orientation::kTransposed},
                                                           {"both", Orientation::kBoth}};
  if (!orientations.contains(spec.orientation()))
    return Invalid("--orientation takes rowwise, transposed or both, not \"", spec.orientation(),
                   "\"");
  CastOptions options;
  if (spec.scale_layout() == "swizzled") {
    options.scale_layout = ScaleLayout::kSwizzled;
  } else if (spec.has_scale_layout() && spec.scale_layout() != "plain") {
    return Invalid("--scale-layout takes plain or swizzled, not \"", spec.scale_layout(), "\"");
  }
  if (spec.has_stochastic_seed()) options.stochastic_seed = spec.stochastic_seed();
  Conversion conversion(spec, job);
  QD_ASSIGN_OR_RETURN(const Model* const model, conversion.Open(/*is_folder=*/false));
  QD_ASSIGN_OR_RETURN(Plan plan,
                      PlanCast(*model, format, orientations.at(spec.orientation()), options));
  QD_RETURN_IF_ERROR(conversion.Check(std::move(plan)));
  return conversion.Finish();
}

}  // namespace quantd
