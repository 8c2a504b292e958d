// calibrate and evaluate.

#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <iostream>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "client/checkpoint/output/target_path.h"
#include "client/cli/commands.h"
#include "client/checkpoint/calibration/worker.h"
#include "client/checkpoint/job/source.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

constexpr int kJsonVersion = 1;

// A NaN comes as null.
double Number(const Json& json) { return json.is_number() ? json.get<double>() : NAN; }

absl::Status CheckStatisticsPath(const ConvertFlags& flags, const Model& model) try {
  QD_RETURN_IF_ERROR(CheckIsPath(flags.destination));
  const TargetPath target(flags.destination);
  QD_RETURN_IF_ERROR(target.Check(model, /*is_folder=*/false, flags.overwrite));
  fs::create_directories(target.Home());
  return access(target.Home().c_str(), W_OK) == 0 ? absl::OkStatus()
                                                  : ErrnoStatus(errno, flags.destination);
} catch (const fs::filesystem_error& error) {
  return ErrnoStatus(error.code().value(), flags.destination);
}

}  // namespace

absl::Status RunCalibrate(const CommonFlags& common, const ConvertFlags& flags) {
  QD_ASSIGN_OR_RETURN(const Model model, OpenSource(flags.source, flags.revision));
  QD_RETURN_IF_ERROR(CheckStatisticsPath(flags, model));
  QD_ASSIGN_OR_RETURN(Json report, Calibrate(common, flags.run, model, flags.destination));
  report.update({{"version", kJsonVersion}, {"statistics", flags.destination}});
  std::cout << (common.json ? Dump(report)
                            : absl::StrFormat("Wrote %s: %d inputs, from %d tokens of %s, on %s\n",
                                              flags.destination, Count(report["inputs"]),
                                              Count(report["tokens"]), Text(report["text"]),
                                              Text(report["device"])));
  return absl::OkStatus();
}

absl::Status RunEvaluate(const CommonFlags& common, const EvaluateFlags& flags) {
  if (!(flags.max_kl.value_or(0) >= 0))
    return Invalid("--max-kl must be a number, and not negative");
  QD_ASSIGN_OR_RETURN(const Model model, OpenSource(flags.checkpoint));
  QD_ASSIGN_OR_RETURN(const Model original, OpenSource(flags.against, flags.revision));
  QD_ASSIGN_OR_RETURN(Json report, Evaluate(common, flags.run, model, original));
  report["version"] = kJsonVersion;
  const double divergence = Number(report["kl_divergence"]);
  std::cout << (common.json
                    ? Dump(report)
                    : absl::StrFormat(
                          "KL divergence:   %.4f\nTop-1 agreement: %.1f%%\n"
                          "Perplexity:      %.3f; the original's is %.3f\n"
                          "On %d tokens of %s, on %s\n",
                          divergence, 100 * Number(report["top1_agreement"]),
                          Number(report["perplexity"]), Number(report["original_perplexity"]),
                          Count(report["tokens"]), Text(report["text"]), Text(report["device"])));
  if (std::isnan(divergence)) return Invalid(flags.checkpoint, " or its original predicts NaN");
  if (divergence <= flags.max_kl.value_or(INFINITY)) return absl::OkStatus();
  return Invalid(flags.checkpoint, ": its KL divergence, ", divergence, ", is over --max-kl ",
                 *flags.max_kl);
}

}  // namespace quantd
