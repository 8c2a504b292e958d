// verify.

#include "client/checkpoint/verify/verify.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "client/checkpoint/job/commands.h"

namespace quantd {
namespace {

// FP4, the coarsest format, leaves about 18 dB of real weights. Wrong scales leave 6 or less.
constexpr double kLeastPlausibleDb = 10;

// No loader is right with a faulty checkpoint, and a promise that fails is a fault.
void JoinVerdicts(const Audience& audience, Findings& findings) {
  const bool faulty = !findings.faults.empty();
  for (Verdict& verdict : findings.weights.verdicts) {
    if (verdict.effect != Effect::kLoads &&
        std::ranges::count(audience.loaders, verdict.loader) > 0)
      findings.faults.push_back(verdict.AsText());
    if (faulty && !verdict.fails())
      verdict = {verdict.loader, Effect::kWrongWeights, findings.faults[0], "quantize it again"};
  }
}

}  // namespace

absl::StatusOr<Report> Run(const v1::VerifySpec& spec, JobContext& job) {
  QD_ASSIGN_OR_RETURN(const Audience audience, Audience::Of(spec));
  QD_ASSIGN_OR_RETURN(const Model model,
                      job.OpenModel({"the checkpoint", spec.checkpoint(),
                                     spec.has_against() ? "" : spec.revision()}));
  std::optional<Model> originals;
  if (spec.has_against()) {
    QD_ASSIGN_OR_RETURN(originals, job.OpenModel({.role = "the original",
                                                  .text = spec.against(),
                                                  .revision = spec.revision(),
                                                  .weights_only = true}));
  }
  BeginStage(job.observer, v1::JobStage::KIND_CHECK);
  QD_ASSIGN_OR_RETURN(Findings findings, Verify(model, originals ? &*originals : nullptr, audience,
                                                [&] { return GoOn(job.observer); }));
  std::vector<CastError> errors;
  if (originals) {
    QD_ASSIGN_OR_RETURN(errors, job.Measure(findings.weights));
  }
  Config tensors = Config::array();
  for (size_t i = 0; i < findings.weights.steps.size(); ++i) {
    const std::string& name = findings.weights.steps[i].name;
    Config& row = tensors.emplace_back(Config{{"name", name}});
    if (!originals) continue;
    row.update(ErrorAsJson(errors[i]));
    if (!(errors[i].SqnrDb() >= kLeastPlausibleDb))
      findings.faults.push_back(
          absl::StrFormat("%s is far from its original: SQNR %.1f dB", name, errors[i].SqnrDb()));
  }
  JoinVerdicts(audience, findings);
  for (const std::string& warning : findings.weights.warnings) job.observer.OnWarning(warning);

  Report report{Dump(Config{{"version", kReportVersion},
                            {"faults", findings.faults},
                            {"warnings", findings.weights.warnings},
                            {"loaders", AsJson(findings.weights.verdicts)},
                            {"tensors", tensors}})};
  for (const std::string& fault : findings.faults)
    absl::StrAppend(&report.text, Printable(fault), "\n");
  absl::StrAppend(&report.text, "Checked ", tensors.size(), " quantized tensors\n",
                  DescribeError(findings.weights, errors), DescribeVerdicts(findings.weights));
  if (!findings.faults.empty())
    report.status = Invalid(spec.checkpoint(), " has faults: ", findings.faults.size());
  return report;
}

}  // namespace quantd
