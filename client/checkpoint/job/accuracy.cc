// calibrate and evaluate.

#include <cmath>

#include "absl/strings/str_format.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "client/checkpoint/calibration/worker.h"
#include "client/checkpoint/job/commands.h"
#include "client/checkpoint/output/runner.h"

namespace quantd {
namespace {

// A NaN comes as null.
double Number(const Json& json) { return json.is_number() ? json.get<double>() : NAN; }

}  // namespace

absl::StatusOr<Report> Run(const v1::CalibrateSpec& spec, JobContext& job) {
  QD_RETURN_IF_ERROR(job.WillWrite({{"the output", spec.statistics()}}));
  QD_RETURN_IF_ERROR(job.WillRead("--text", spec.text()));
  QD_ASSIGN_OR_RETURN(const auto output,
                      job.OpenOutput(spec.statistics(), /*is_folder=*/false, spec.overwrite()));
  const auto check = [&] { return output->Check({}); };
  QD_ASSIGN_OR_RETURN(const Model model,
                      job.OpenModel({"the source", spec.source(), spec.revision(),
                                     /*headers_only=*/false, check}));
  BeginStage(job.observer, v1::JobStage::KIND_CHECK);
  QD_RETURN_IF_ERROR(check());
  QD_ASSIGN_OR_RETURN(Calibration calibration,
                      Calibrate(ModelRun::Of(spec, job.resources.cpu_only), model, job.observer));
  QD_RETURN_IF_ERROR(WriteCopy(calibration.statistics, *output, job.observer));
  Json& about = calibration.about;
  about.update({{"version", kReportVersion}, {"statistics", spec.statistics()}});
  return Report{Dump(about), absl::StrFormat("Wrote %s: %d inputs, from %d tokens of %s, on %s\n",
                                             Printable(spec.statistics()), Count(about["inputs"]),
                                             Count(about["tokens"]), Printable(Text(about["text"])),
                                             Text(about["device"]))};
}

absl::StatusOr<Report> Run(const v1::EvaluateSpec& spec, JobContext& job) {
  QD_RETURN_IF_ERROR(job.WillRead("--text", spec.text()));
  QD_ASSIGN_OR_RETURN(const Model model, job.OpenModel({"the checkpoint", spec.checkpoint()}));
  QD_ASSIGN_OR_RETURN(const Model original,
                      job.OpenModel({"the original", spec.against(), spec.revision()}));
  QD_ASSIGN_OR_RETURN(Json found, Evaluate(ModelRun::Of(spec, job.resources.cpu_only), model,
                                           original, job.observer));
  found["version"] = kReportVersion;
  const double divergence = Number(found["kl_divergence"]);
  Report report{Dump(found),
                absl::StrFormat("KL divergence:   %.4f\nTop-1 agreement: %.1f%%\n"
                                "Perplexity:      %.3f; the original's is %.3f\n"
                                "On %d tokens of %s, on %s\n",
                                divergence, 100 * Number(found["top1_agreement"]),
                                Number(found["perplexity"]), Number(found["original_perplexity"]),
                                Count(found["tokens"]), Printable(Text(found["text"])),
                                Text(found["device"]))};
  if (std::isnan(divergence)) {
    report.status = Invalid(spec.checkpoint(), " or its original predicts NaN");
  } else if (spec.has_max_kl() && divergence > spec.max_kl()) {
    report.status = Invalid(spec.checkpoint(), ": its KL divergence, ", divergence,
                            ", is over --max-kl ", spec.max_kl());
  }
  return report;
}

}  // namespace quantd
