// evaluate.

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "client/checkpoint/calibration/statistics.h"
#include "client/checkpoint/calibration/worker.h"
#include "client/checkpoint/job/commands.h"
#include "client/checkpoint/verify/verify.h"

namespace quantd {
namespace {

// A NaN comes as null.
double Number(const Json& json) { return json.is_number() ? json.get<double>() : NAN; }

absl::StatusOr<Loader> EngineOf(const Audience& audience) {
  if (audience.loaders.empty() && !audience.unguarded) return Loader::kVllm;
  if (audience.loaders.size() != 1 || !audience.engines_only())
    return Invalid("evaluate's --for takes one engine: vllm or sglang");
  if (audience.gpus.empty()) return Invalid("evaluate's --for needs --gpu");
  return audience.loaders[0];
}

// There are no figures to give for a GPU on which the engine would not serve the checkpoint.
absl::Status CheckServed(const Verdict& verdict, Observer& observer) {
  for (const Verdict::OnGpu& on : verdict.gpus) {
    const std::string what =
        absl::StrCat(NameOf(verdict.loader), " on ", NameOf(on.gpu), ": ", on.why);
    if (on.effect > Effect::kUntested) return Invalid(what);
    if (on.effect == Effect::kUntested) observer.OnWarning(what);
  }
  return absl::OkStatus();
}

// Where the figures hold, when no GPU was named.
std::string DescribeDeclared(const Verdict& verdict) {
  std::vector<Generation> others;
  for (const Verdict::OnGpu& on : verdict.gpus) {
    if (on.effect == Effect::kLoads && on.activations != verdict.declared) others.push_back(on.gpu);
  }
  if (others.empty()) return "";
  return absl::StrCat("With the config's activations. vllm gives others on ", NamesOf(others),
                      "; --gpu has those\n");
}

// With its interval, if it has one.
std::string DescribeFigure(const Json& found, std::string_view name, int digits,
                           std::string_view unit = "") {
  const auto show = [&](const Json& number) {
    return absl::StrFormat("%.*f%s", digits, Number(number) * (unit.empty() ? 1 : 100), unit);
  };
  const Json& ends = Member(Member(found, "intervals"), name);
  return show(Member(found, name)) +
         (ends.size() == 2 ? absl::StrCat(" (", show(ends[0]), " to ", show(ends[1]), ")") : "");
}

std::string DescribeFigures(const Json& found) {
  const double divergence = Number(found["kl_divergence"]);
  const int digits = divergence > 0 && divergence < 0.01 ? 6 : 4;
  std::string text =
      absl::StrCat("KL divergence:   ", DescribeFigure(found, "kl_divergence", digits),
                   "\nTop-1 agreement: ", DescribeFigure(found, "top1_agreement", 1, "%"), "\n");
  if (!found.contains("perplexity")) return text;
  return absl::StrCat(text, "Perplexity:      ", DescribeFigure(found, "perplexity", 3),
                      "\nThe original's:  ", DescribeFigure(found, "original_perplexity", 3),
                      "\nTheir ratio:     ", DescribeFigure(found, "perplexity_ratio", 4), "\n");
}

std::string DescribeBasis(const Json& found) {
  constexpr int64_t kLeastSequences = 4;
  const int64_t predictions = Count(Member(found, "predictions"));
  std::string text = absl::StrCat(
      predictions > 1 ? absl::StrCat("With 95% intervals, from ", predictions, " predictions")
                      : "From one prediction",
      " on ", DescribeOrigin(found, Printable), ", on ", Text(Member(found, "device")), "\n");
  if (predictions > 1 && Count(Member(Member(found, "data"), "sequences")) < kLeastSequences)
    text += "So few passages do not show how other text differs; give more --text or --tokens\n";
  return text;
}

absl::Status Judge(const v1::EvaluateSpec& spec, const Json& found) {
  const double divergence = Number(found["kl_divergence"]);
  if (std::isnan(divergence)) return Invalid(spec.checkpoint(), " or its original predicts NaN");
  if (!spec.has_max_kl() || divergence <= spec.max_kl()) return absl::OkStatus();
  return Invalid(spec.checkpoint(), ": its KL divergence, ", divergence, ", is over --max-kl ",
                 spec.max_kl());
}

}  // namespace

absl::StatusOr<Report> Run(const v1::EvaluateSpec& spec, JobContext& job) {
  QD_ASSIGN_OR_RETURN(const Audience audience, Audience::Of(spec));
  QD_ASSIGN_OR_RETURN(const Loader engine, EngineOf(audience));
  if (std::ranges::count(audience.gpus, Generation::kAmd) > 0)
    return Invalid(NameOf(engine), " on AMD: its kernels have not been tried");
  QD_RETURN_IF_ERROR(job.WillReadText(job.RunOf(spec)));
  QD_ASSIGN_OR_RETURN(const Model model, job.OpenModel({"the checkpoint", spec.checkpoint()}));
  Verdict verdict{engine};
  if (DeclaresQuantization(model)) {
    QD_ASSIGN_OR_RETURN(const std::vector<Verdict> verdicts, VerdictsOf(model, audience));
    verdict = verdicts[static_cast<size_t>(engine)];
  }
  if (!audience.gpus.empty()) QD_RETURN_IF_ERROR(CheckServed(verdict, job.observer));
  QD_ASSIGN_OR_RETURN(const Model original,
                      job.OpenModel({"the original", spec.against(), spec.revision()}));

  std::vector<std::optional<Server>> servers;
  servers.reserve(audience.gpus.size());
  for (const Generation gpu : audience.gpus) servers.emplace_back(Server{engine, gpu});
  if (servers.empty()) servers.emplace_back();
  Report report;
  // The figures of the GPU that does worst, and those of each.
  Json worst, each;
  for (const std::optional<Server>& server : servers) {
    QD_ASSIGN_OR_RETURN(const Json found,
                        Evaluate(job.RunOf(spec), model, original, server, job.observer));
    if (worst.is_null() || Number(found["kl_divergence"]) > Number(worst["kl_divergence"]) ||
        found["kl_divergence"].is_null())
      worst = found;
    if (server) {
      each[NameOf(server->gpu)] = found;
      absl::StrAppend(&report.text, "As ", NameOf(engine), " serves it on ", NameOf(server->gpu),
                      ":\n");
    }
    report.text += DescribeFigures(found);
  }
  report.text += DescribeBasis(worst) + (each.is_null() ? DescribeDeclared(verdict) : "");
  report.status = Judge(spec, worst);
  worst["version"] = kReportVersion;
  if (!each.is_null()) worst.update({{"engine", NameOf(engine)}, {"gpus", each}});
  report.json = Dump(worst);
  return report;
}

}  // namespace quantd
