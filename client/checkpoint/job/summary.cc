#include "client/checkpoint/job/summary.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/printable.h"
#include "client/checkpoint/calibration/statistics.h"
#include "client/checkpoint/job/report.h"
#include "kernels/names.h"

namespace quantd {
namespace {

std::string Size(int64_t bytes) { return FormatBytes(static_cast<double>(bytes)); }

// An embedding is read twice if its head is untied, and counts once.
int64_t SourceBytes(const Plan& plan, const Model& source) {
  return std::min(plan.InputBytes(), source.TensorBytes());
}

std::string Fate(const Step& step) {
  const std::string_view reason = step.reason ? TextOf(*step.reason) : "";
  if (const auto* pass = step.As<Pass>()) {
    return pass->converts() ? "converted from mxfp4 to nvfp4"
                            : absl::StrCat("kept in ", pass->format->name, ": ", reason);
  }
  if (step.cast() == nullptr) return absl::StrCat("kept: ", reason);
  if (!step.Quantizes() && !reason.empty()) return absl::StrCat("dequantized and kept: ", reason);
  return absl::StrCat(
      step.Quantizes() ? "quantized to " : "dequantized from ", NameOf(step.cast()->kernel.format),
      step.Calibrated() && step.cast()->kernel.format->calibrates() ? ", with statistics" : "");
}

std::string_view Way(bool shared) { return shared ? "shared files" : "messages"; }

std::string ListSteps(const Plan& plan) {
  std::string text;
  for (const Step& step : plan.steps) {
    absl::StrAppend(&text, Printable(step.name), "  ", Fate(step),
                    step.fused_set().empty() ? "" : ", fused in ", Printable(step.fused_set()),
                    "\n");
  }
  return text + "\n";
}

std::string TallyFates(const Plan& plan) {
  struct Tally {
    int64_t tensors = 0, bytes = 0;
    std::string_view example;
  };
  // Casts sort first.
  std::map<std::pair<bool, std::string>, Tally> tallies;
  for (const Step& step : plan.steps) {
    Tally& tally = tallies[{step.cast() == nullptr, Fate(step)}];
    if (tally.tensors++ == 0 && step.cast() == nullptr) tally.example = step.name;
    tally.bytes += step.InputBytes();
  }
  std::string text;
  const auto total = static_cast<double>(std::max<int64_t>(plan.InputBytes(), 1));
  for (const auto& [fate, tally] : tallies) {
    absl::StrAppendFormat(&text, "  %5d %-7s %8s %5.1f%%  %s", tally.tensors,
                          tally.tensors == 1 ? "tensor" : "tensors", Size(tally.bytes),
                          100 * static_cast<double>(tally.bytes) / total, fate.second);
    absl::StrAppend(&text,
                    tally.example.empty() ? ""
                                          : absl::StrCat(" (", Printable(tally.example),
                                                         tally.tensors > 1 ? ", ...)" : ")"),
                    "\n");
  }
  return text;
}

std::string TallyRoles(const Plan& plan) {
  std::string text;
  for (const auto& [key, share] : plan.roles) {
    absl::StrAppendFormat(&text, "Role:   %-14s %-10s %8s from %s\n", NameOf(key.first), key.second,
                          Size(share.output_bytes), Size(share.input_bytes));
  }
  return text;
}

std::string DescribeFit(const Fit& fit, bool with_curve) {
  const std::optional<double>& forecast = fit.chosen->forecast_kl;
  std::string text = absl::StrFormat(
      "Size:   %d bytes of weight files, of the %d allowed; %.2f bits for each weight; %s\n",
      fit.bytes, fit.limit, fit.BitsIn(fit.bytes),
      forecast ? absl::StrFormat("forecast KL divergence %.3g%s", *forecast, fit.chosen->Caveat())
               : "the schemes are a guess, and --errors FILE would measure them");
  if (!with_curve || !forecast) return text;
  text += "Curve:   bits       size  forecast KL\n";
  for (const Cost& point : fit.curve) {
    absl::StrAppendFormat(&text, "        %5.2f %10s  %.3g\n", fit.BitsIn(point.bytes),
                          Size(point.bytes), point.error);
  }
  return text;
}

Config FitAsJson(const Fit& fit) {
  const std::optional<double>& forecast = fit.chosen->forecast_kl;
  Config json = {{"limit_bytes", fit.limit},
                 {"bytes", fit.bytes},
                 {"bits", fit.BitsIn(fit.bytes)},
                 {"weights", fit.weights},
                 {"smallest_bytes", fit.curve[0].bytes}};
  for (const Fit::OfLayer& layer : fit.layers) {
    Config& row = json["layers"].emplace_back(Config{{"module", layer.module},
                                                     {"role", NameOf(layer.role)},
                                                     {"scheme", layer.scheme},
                                                     {"bytes", layer.cost.bytes}});
    if (forecast) row["forecast_kl"] = layer.cost.error;
  }
  if (!forecast) return json;
  json["forecast_kl"] = *forecast;
  if (fit.chosen->forecast_is_partial) json["forecast_is_partial"] = true;
  for (const Cost& point : fit.curve) {
    json["curve"].push_back(
        {{"bytes", point.bytes}, {"bits", fit.BitsIn(point.bytes)}, {"forecast_kl", point.error}});
  }
  return json;
}

Config TargetAsJson(const Target& target, const Plan& plan) {
  Config json = {{"dialect", target.dialect->name},
                 {"format", target.usual.SchemeText()},
                 {"settings", Config::array()}};
  if (target.spec.has_recipe()) json["recipe"] = target.spec.recipe();
  if (target.kv_cache()) json["kv_cache"] = "fp8";
  for (const Setting& setting : target.settings)
    json["settings"].push_back({{"selector", setting.selector}, {"scheme", setting.SchemeText()}});
  for (const auto& [key, share] : plan.roles) {
    json["roles"].push_back({{"role", NameOf(key.first)},
                             {"scheme", key.second},
                             {"tensors", share.tensors},
                             {"input_bytes", share.input_bytes},
                             {"output_bytes", share.output_bytes}});
  }
  return json;
}

}  // namespace

std::vector<std::string> Summary::WarnOfResults() {
  std::vector<std::string> warnings;
  for (const std::string& name : Nonfinite())
    warnings.push_back(
        absl::StrCat("tensor ", name, " holds a NaN or an infinity, and has NaN scales there"));
  for (size_t i = 0; written && i < plan.steps.size(); ++i) {
    if (!written->results[i].value_or(StepResult{}).overflows) continue;
    warnings.push_back(plan.warnings.emplace_back(absl::StrCat(
        "tensor ", plan.steps[i].name,
        " has values that round past the largest of its type, and overflow if a loader "
        "restores them to it")));
  }
  return warnings;
}

std::vector<std::string> Summary::Nonfinite() const {
  std::vector<std::string> names;
  for (size_t i = 0; written && i < plan.steps.size(); ++i) {
    if (written->results[i].value_or(StepResult{}).nonfinite) names.push_back(plan.steps[i].name);
  }
  return names;
}

std::string Summary::AsText() const {
  const size_t files = plan.Files().size();
  if (written && part && !written->published) {
    return absl::StrFormat("Part %d/%d wrote %d of the %d files; %s %s\n", part->index, part->count,
                           written->written_files, files, destination,
                           written->complete ? "is complete" : "appears when every part is done");
  }
  std::string text = written ? "" : ListSteps(plan);
  if (!plan.shortfall.empty()) absl::StrAppend(&text, Printable(plan.shortfall), "\n");
  absl::StrAppendFormat(&text, "%s %s: %s from %s, in %d %s\n%s", written ? "Wrote" : "Would write",
                        destination, Size(plan.OutputBytes()), Size(SourceBytes(plan, *source)),
                        files, files == 1 ? "file" : "files", TallyFates(plan));
  absl::StrAppend(&text, TallyRoles(plan), fit ? DescribeFit(*fit, !written) : "",
                  DescribeVerdicts(plan));
  if (!copied.empty())
    absl::StrAppend(&text, "Copied: ", Printable(absl::StrJoin(copied, ", ")), "\n");
  if (const auto& hub = source->hub)
    absl::StrAppend(&text, "Source: ", hub->id, " at ", hub->commit, "\n");
  if (!calibration.is_null())
    absl::StrAppend(&text, "Calibration: ", DescribeOrigin(calibration, Printable),
                    Member(calibration, "resumed") == true ? ", from the earlier run" : "", "\n");
  if (!written) return text;
  if (written->resumed_files > 0)
    absl::StrAppend(&text, "Resumed: ", written->resumed_files,
                    " of the files were finished already\n");
  std::vector<CastError> errors;
  errors.reserve(written->results.size());
  for (const auto& result : written->results) errors.push_back(result.value_or(StepResult{}).error);
  absl::StrAppend(&text, DescribeError(plan, errors));
  absl::StrAppendFormat(&text, "Device: %s\nTime:   %.2f s; read through %s, written through %s\n",
                        written->devices, seconds, Way(written->shared_input),
                        Way(written->shared_output));
  return text;
}

std::string Summary::AsJson() const {
  Config json = {{"version", kReportVersion},
                 {"destination", destination},
                 {"dry_run", !written},
                 {"input_bytes", SourceBytes(plan, *source)},
                 {"output_bytes", plan.OutputBytes()},
                 {"files", plan.Files().size()},
                 {"warnings", plan.warnings}};
  if (!plan.shortfall.empty()) json["shortfall"] = plan.shortfall;
  if (plan.is_folder) {
    json["copied"] = copied;
    Config& left_out = json["left_out"] = Config::object();
    for (const auto& [name, left] : source->left_out) left_out[name] = left.why;
  }
  if (const auto& hub = source->hub) json["source"] = {{"id", hub->id}, {"commit", hub->commit}};
  if (!calibration.is_null()) json["calibration"] = calibration;
  if (target != nullptr) json.update(TargetAsJson(*target, plan));
  if (fit) json["size"] = FitAsJson(*fit);
  if (!plan.verdicts.empty())
    json.update({{"loaders", quantd::AsJson(plan.verdicts)}, {"adaptations", plan.adaptations}});
  if (written) {
    json.update({{"devices", written->devices},
                 {"seconds", seconds},
                 {"shared_input", written->shared_input},
                 {"shared_output", written->shared_output},
                 {"complete", written->complete},
                 {"published", written->published},
                 {"written_files", written->written_files},
                 {"resumed_files", written->resumed_files},
                 {"nonfinite", Nonfinite()}});
  }
  Config& tensors = json["tensors"] = Config::array();
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const Step& step = plan.steps[i];
    const Cast* cast = step.cast();
    Config& row =
        tensors.emplace_back(Config{{"name", step.name},
                                    {"action", cast == nullptr ? "keep" : NameOf(cast->kernel.op)},
                                    {"input_bytes", step.InputBytes()},
                                    {"output_bytes", step.OutputBytes()}});
    if (step.reason) row["reason"] = TextOf(*step.reason);
    const auto* pass = step.As<Pass>();
    if (pass != nullptr) row["format"] = pass->format->name;
    if (cast != nullptr) row["format"] = NameOf(cast->kernel.format);
    if (pass != nullptr && pass->converts()) row["action"] = "convert";
    if (step.Calibrated()) row["statistics"] = true;
    if (!step.fused_set().empty()) row["fused_set"] = step.fused_set();
    if (!written || !written->results[i]) continue;
    const StepResult& result = *written->results[i];
    if (plan.weights && (step.Quantizes() || pass != nullptr))
      row.update(ErrorAsJson(result.error));
    if (result.overflows) row["overflows"] = true;
  }
  return Dump(json);
}

}  // namespace quantd
