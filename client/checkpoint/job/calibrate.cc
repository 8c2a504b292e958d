// calibrate.

#include "absl/strings/str_format.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "client/checkpoint/calibration/statistics.h"
#include "client/checkpoint/calibration/worker.h"
#include "client/checkpoint/job/commands.h"
#include "client/checkpoint/job/journal.h"
#include "client/checkpoint/output/runner.h"

namespace quantd {

absl::StatusOr<Report> Run(const v1::CalibrateSpec& spec, JobContext& job) {
  QD_RETURN_IF_ERROR(job.WillWrite({{"the output", spec.statistics()}}));
  QD_RETURN_IF_ERROR(job.WillReadText(job.RunOf(spec)));
  QD_ASSIGN_OR_RETURN(const auto output,
                      job.OpenOutput(spec.statistics(), /*is_folder=*/false, spec.overwrite()));
  const auto check = [&] { return output->Check({}); };
  QD_ASSIGN_OR_RETURN(const Model model,
                      job.OpenModel({"the source", spec.source(), spec.revision(),
                                     /*headers_only=*/false, check}));
  BeginStage(job.observer, v1::JobStage::KIND_CHECK);
  QD_RETURN_IF_ERROR(check());
  QD_ASSIGN_OR_RETURN(Calibration calibration, Calibrate(job.RunOf(spec), model, job.observer));
  Json& about = calibration.about;
  about.update({{"version", kReportVersion}, {"statistics", spec.statistics()}});
  Report report{Dump(about),
                absl::StrFormat("Wrote %s: %d inputs, from %s, on %s\n",
                                Printable(spec.statistics()), Count(about["inputs"]),
                                DescribeOrigin(about, Printable), Text(about["device"]))};
  BeginStage(job.observer, v1::JobStage::KIND_PUBLISH);
  QD_RETURN_IF_ERROR(
      WriteCopy(calibration.statistics, *output, job.observer,
                job.journal.Follow(*output, spec.statistics(), /*is_folder=*/false,
                                   [&](const Written& /*written*/) { return report; })));
  return report;
}

}  // namespace quantd
