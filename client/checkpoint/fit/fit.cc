#include "client/checkpoint/fit/fit.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "client/checkpoint/fit/search.h"
#include "client/checkpoint/quantize/planner.h"

namespace quantd {
namespace {

constexpr double kBitsOfAStep = 0.25, kBitsOfACurve = 6;
// A choice for vLLM alone is worth a word if it has under this share of the error.
constexpr double kMuchBetter = 0.7;

int64_t WeightsIn(const Survey& survey) {
  int64_t count = 0;
  for (const Survey::Weight& weight : survey.weights()) {
    int64_t own = weight.tied ? 0 : 1;
    for (const int64_t side : weight.wide.wide_output().tensor.shape) own *= side;
    count += own;
  }
  return std::max<int64_t>(count, 1);
}

int64_t BytesFor(double bits, const Fit& fit) {
  return static_cast<int64_t>(bits * static_cast<double>(fit.weights) / 8);
}

// Who must take the output. A later one is for a size that those before cannot meet.
std::vector<std::vector<Loader>> AudiencesOf(const Drafts& drafts) {
  const Audience& audience = drafts.target().audience;
  if (audience.unguarded || !audience.loaders.empty()) return {audience.loaders};
  std::vector<Loader> usual = {Loader::kVllm, Loader::kTransformers};
  std::erase_if(usual, [&](Loader loader) {
    return !drafts.chooser().views()[static_cast<size_t>(loader)].untested.empty();
  });
  if (usual.size() < 2) return {usual};
  return {usual, {usual[0]}, {usual[1]}};
}

absl::Status TooSmall(const Drafts& drafts, const Fit& fit, int64_t smallest) {
  const bool stacks = std::ranges::count(drafts.survey().weights(), Reason::kStackForEngines,
                                         &Survey::Weight::obstacle) > 0;
  return Invalid(absl::StrFormat(
      "--size %s cannot be met: the smallest that can is %d bytes, or %.2fbits%s",
      drafts.target().spec.size(), smallest, std::ceil(fit.BitsIn(smallest) * 100) / 100,
      stacks ? "; to quantize the experts too, give --for vllm or --for sglang" : ""));
}

// What a job with one scheme would be told, or else a loader's objection.
absl::Status NoChoice(const Model& model, const Menu& menu, const std::string& objection) {
  const auto finest = std::ranges::max_element(Candidates(), {}, [](const Scheme& scheme) {
    return std::pair(scheme.format->element_bits, -scheme.format->region_columns);
  });
  const absl::Status status =
      PlanQuantize(model, menu.throughout(finest - Candidates().begin()).target,
                   {.headers_only = true})
          .status();
  if (!status.ok() && objection.empty()) return status;
  return Invalid("--size finds no scheme that the loaders take; for one, ", objection);
}

absl::Status Describe(const Drafts& drafts, const Menu& menu, const Draft& draft, Fit& fit) {
  QD_ASSIGN_OR_RETURN(const auto steps, drafts.StepsOf(draft));
  std::map<size_t, int64_t> bytes;
  for (const auto& [step, layer] : steps) {
    if (layer && (draft.layers[*layer].scheme || step.reason == Reason::kBySize))
      bytes[*layer] += step.OutputBytes();
  }
  for (const auto& [index, own] : bytes) {
    const Layer& layer = draft.layers[index];
    fit.layers.push_back({layer.module,
                          layer.routed ? Role::kExperts : layer.info.role,
                          std::string(layer.scheme ? layer.scheme->name() : "keep"),
                          {own, layer.scheme ? menu.ErrorOf(index, *layer.scheme) : 0}});
  }
  return absl::OkStatus();
}

void DrawCurve(const Search& search, const Cost& smallest, Fit& fit) {
  fit.curve = {smallest};
  const double first = fit.BitsIn(smallest.bytes), least = search.LeastErrorIn(INT64_MAX);
  for (auto step = static_cast<int>(first / kBitsOfAStep) + 1;
       step * kBitsOfAStep <= first + kBitsOfACurve && fit.curve.back().error > least; ++step) {
    const int64_t bytes = BytesFor(step * kBitsOfAStep, fit);
    fit.curve.push_back({bytes, search.LeastErrorIn(bytes)});
  }
}

void WarnIfVllmGains(const Model& model, const Target& target, const ErrorTable& table, Fit& fit) {
  if (target.audience.unguarded || !target.audience.loaders.empty()) return;
  const absl::StatusOr<Fit> alone =
      FitToSize(model, target.For(target.audience.With({Loader::kVllm})), table);
  const double own = fit.chosen->forecast_kl.value_or(0);
  if (!alone.ok() || alone->chosen->forecast_kl.value_or(0) >= kMuchBetter * own) return;
  fit.warnings.push_back(absl::StrFormat(
      "with --for vllm, which lets transformers fail, the forecast KL divergence is %.3g and not "
      "%.3g",
      alone->chosen->forecast_kl.value_or(0), own));
}

}  // namespace

absl::StatusOr<Fit> FitToSize(const Model& model, const Target& target, const ErrorTable& table,
                              int64_t max_file_bytes) {
  QD_ASSIGN_OR_RETURN(const auto drafts, Drafts::Of(model, target));
  QD_ASSIGN_OR_RETURN(const Menu menu, Menu::Of(*drafts, table));
  Fit fit{.weights = WeightsIn(drafts->survey())};
  const SizeLimit size = target.size.value_or(SizeLimit{});
  fit.limit = size.bytes + BytesFor(size.bits, fit);
  int64_t least = INT64_MAX;
  std::string objection;
  for (const std::vector<Loader>& loaders : AudiencesOf(*drafts)) {
    Search search(*drafts, menu, loaders, max_file_bytes);
    QD_ASSIGN_OR_RETURN(const std::optional<Search::Found> best, search.BestIn(fit.limit));
    QD_ASSIGN_OR_RETURN(const std::optional<Search::Found> smallest, search.Smallest());
    objection = search.first_objection();
    if (!smallest || !smallest->draft.CastsAny()) continue;
    least = std::min(least, smallest->cost.bytes);
    if (!best) continue;
    if (!best->draft.CastsAny()) {
      return Invalid(model.path.native(), " fits --size ", target.spec.size(),
                     " unquantized: it takes ", FormatBytes(static_cast<double>(best->cost.bytes)));
    }
    Chosen chosen = *best->draft.target.chosen;
    if (!table.empty()) chosen.forecast_kl = best->cost.error;
    fit.chosen = std::make_shared<Chosen>(std::move(chosen));
    fit.bytes = best->cost.bytes;
    QD_RETURN_IF_ERROR(Describe(*drafts, menu, best->draft, fit));
    DrawCurve(search, smallest->cost, fit);
    if (!table.empty()) WarnIfVllmGains(model, target, table, fit);
    return fit;
  }
  return least == INT64_MAX ? NoChoice(model, menu, objection) : TooSmall(*drafts, fit, least);
}

}  // namespace quantd
