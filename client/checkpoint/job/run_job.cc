#include "client/checkpoint/job/run_job.h"

#include "base/status_macros.h"
#include "client/checkpoint/job/commands.h"
#include "client/checkpoint/job/journal.h"
#include "proto/job_spec.h"

namespace quantd {
namespace {

absl::StatusOr<Report> RunCommand(const v1::JobSpec& spec, JobContext& job) {
  switch (spec.command_case()) {
    case v1::JobSpec::kQuantize:
      return Run(spec.quantize(), job);
    case v1::JobSpec::kDequantize:
      return Run(spec.dequantize(), job);
    case v1::JobSpec::kVerify:
      return Run(spec.verify(), job);
    case v1::JobSpec::kCalibrate:
      return Run(spec.calibrate(), job);
    case v1::JobSpec::kEvaluate:
      return Run(spec.evaluate(), job);
    case v1::JobSpec::kCast:
      return Run(spec.cast(), job);
    case v1::JobSpec::COMMAND_NOT_SET:
      break;
  }
  return absl::InternalError("CheckSpec passed a job with no command");
}

}  // namespace

absl::StatusOr<Report> RunJob(const v1::JobSpec& spec, const Resources& resources,
                              Observer& observer) {
  QD_RETURN_IF_ERROR(CheckSpec(spec));
  BeginStage(observer, v1::JobStage::KIND_OPEN);
  QD_ASSIGN_OR_RETURN(Journal journal, Journal::Open(resources.journal));
  JobContext job(resources, observer, journal);
  QD_ASSIGN_OR_RETURN(const std::optional<Report> earlier, journal.Recover(job));
  if (earlier) return *earlier;
  absl::StatusOr<Report> report = RunCommand(spec, job);
  // Ctrl-C reaches the programs that a job has started too, and it may meet their end first.
  if (!report.ok() && observer.ShouldStop() &&
      !report.status().message().starts_with("interrupted"))
    return GoOn(observer);
  return report;
}

absl::StatusOr<Report> ConcludeJob(const Resources& resources, Observer& observer) {
  QD_ASSIGN_OR_RETURN(Journal journal, Journal::Open(resources.journal));
  const JobContext job(resources, observer, journal);
  const absl::StatusOr<std::optional<Report>> earlier = journal.Recover(job);
  if (earlier.ok() && *earlier) return **earlier;
  if (!earlier.ok()) {
    observer.OnWarning(
        absl::StrCat("the output may have been published: ", earlier.status().message()));
    return earlier.status();
  }
  QD_RETURN_IF_ERROR(journal.Clear(job));
  return absl::NotFoundError("the job has published nothing");
}

}  // namespace quantd
