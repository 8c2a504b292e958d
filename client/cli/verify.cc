#include "client/checkpoint/verify/verify.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/str_format.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "client/checkpoint/storage/mirror.h"
#include "client/checkpoint/output/pipeline.h"
#include "client/cli/commands.h"
#include "client/cli/progress.h"
#include "client/checkpoint/job/source.h"
#include "client/checkpoint/job/summary.h"

namespace quantd {
namespace {

constexpr int kJsonVersion = 1;
// FP4, the coarsest format, leaves about 18 dB of real weights. Wrong scales leave 6 or less.
constexpr double kLeastPlausibleDb = 10;

absl::StatusOr<std::vector<CastError>> Measure(const CommonFlags& common, const Plan& weights) {
  QD_ASSIGN_OR_RETURN(const Daemons daemons, Daemons::Open(common.daemons, ReadOnlyRoots(weights)));
  ProgressBar bar(WorkBytes(weights.steps), common.json_progress);
  return Pipeline(weights, daemons.client,
                  [&](int64_t bytes) {
                    bar.Add(bytes);
                    return absl::OkStatus();
                  })
      .Measure();
}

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

absl::Status RunVerify(const CommonFlags& common, const VerifyFlags& flags) {
  Audience audience{.ranks = flags.audience.ranks};
  QD_ASSIGN_OR_RETURN(audience.loaders, ParseLoaders(flags.audience.loaders));
  QD_ASSIGN_OR_RETURN(const Model model,
                      OpenSource(flags.checkpoint, flags.against.empty() ? flags.revision : ""));
  std::optional<Model> originals;
  if (!flags.against.empty()) {
    QD_ASSIGN_OR_RETURN(originals, OpenSource(flags.against, flags.revision));
  }
  QD_ASSIGN_OR_RETURN(Findings findings,
                      Verify(model, originals ? &*originals : nullptr, audience));
  std::vector<CastError> errors;
  if (originals) {
    QD_ASSIGN_OR_RETURN(errors, Measure(common, findings.weights));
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
  for (std::string& fault : findings.faults) fault = WithAddresses(fault);
  for (const std::string& warning : findings.weights.warnings) Warn(warning);

  if (common.json) {
    std::cout << Dump(Config{{"version", kJsonVersion},
                             {"faults", findings.faults},
                             {"warnings", findings.weights.warnings},
                             {"loaders", AsJson(findings.weights.verdicts)},
                             {"tensors", tensors}});
  } else {
    for (const std::string& fault : findings.faults) std::cout << Printable(fault) << '\n';
    std::cout << "Checked " << tensors.size() << " quantized tensors\n"
              << DescribeError(findings.weights, errors) << DescribeVerdicts(findings.weights);
  }
  return findings.faults.empty()
             ? absl::OkStatus()
             : Invalid(flags.checkpoint, " has faults: ", findings.faults.size());
}

}  // namespace quantd
