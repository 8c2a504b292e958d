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

int64_t FileBytesOf(const Model& model) {
  int64_t bytes = 0;
  for (const auto& shard : model.shards) {
    const std::vector<TensorEntry>& tensors = shard->header.tensors;
    if (!tensors.empty()) bytes += tensors.back().offset + tensors.back().bytes;
  }
  return bytes;
}

int64_t BytesFor(double bits, const Fit& fit) {
  return static_cast<int64_t>(bits * static_cast<double>(fit.weights) / 8);
}

// Who must take the output. They are the same at every size, so more bytes never give more error.
std::vector<Loader> LoadersOf(const Drafts& drafts) {
  const Audience& audience = drafts.target().audience;
  if (audience.unguarded || !audience.loaders.empty()) return audience.loaders;
  std::vector<Loader> usual = {Loader::kVllm, Loader::kTransformers};
  std::erase_if(usual, [&](Loader loader) {
    return !drafts.chooser().views()[static_cast<size_t>(loader)].untested.empty();
  });
  return usual;
}

// The job as it would be with --for vllm, which allows the most: the experts of any model, and
// often the embedding.
class ForVllm {
 public:
  // Null if the target names a loader, or could not be for vLLM.
  static std::unique_ptr<ForVllm> Of(const Model& model, const Target& target,
                                     const ErrorTable& table, int64_t max_file_bytes) {
    if (!target.audience.loaders.empty()) return nullptr;
    const Target own = target.For(target.audience.With({Loader::kVllm}));
    absl::StatusOr<std::unique_ptr<Drafts>> drafts = Drafts::Of(model, own);
    if (!drafts.ok()) return nullptr;
    absl::StatusOr<Menu> menu = Menu::Of(**drafts, table);
    if (!menu.ok()) return nullptr;
    return std::make_unique<ForVllm>(*std::move(drafts), *std::move(menu), max_file_bytes);
  }

  ForVllm(std::unique_ptr<Drafts> drafts, Menu menu, int64_t max_file_bytes)
      : drafts_(std::move(drafts)),
        menu_(std::move(menu)),
        search_(*drafts_, menu_, {Loader::kVllm}, max_file_bytes) {}

  Search& search() { return search_; }

 private:
  const std::unique_ptr<Drafts> drafts_;
  const Menu menu_;
  Search search_;
};

std::string DescribeSmallest(const Fit& fit, int64_t bytes) {
  return absl::StrFormat("%d bytes, or %.2fbits", bytes, std::ceil(fit.BitsIn(bytes) * 100) / 100);
}

// `for_vllm` may be null.
absl::Status TooSmall(const Target& target, const Fit& fit, int64_t smallest, ForVllm* for_vllm) {
  std::string hint;
  if (for_vllm != nullptr) {
    QD_ASSIGN_OR_RETURN(const auto its, for_vllm->search().Smallest());
    if (its && its->cost.bytes < smallest)
      hint = "; with --for vllm it is " + DescribeSmallest(fit, its->cost.bytes);
  }
  return Invalid("--size ", target.spec.size(), " cannot be met: the smallest that can is ",
                 DescribeSmallest(fit, smallest), hint);
}

// What a job with one scheme would be told, or else a loader's objection.
absl::Status NoChoice(const Model& model, const Menu& menu, const std::string& objection,
                      ForVllm* for_vllm) {
  const auto finest = std::ranges::max_element(Candidates(), {}, [](const Scheme& scheme) {
    return std::pair(scheme.format->element_bits, -scheme.format->region_columns);
  });
  const absl::Status status =
      PlanQuantize(model, menu.throughout(finest - Candidates().begin()).target,
                   {.headers_only = true})
          .status();
  if (!status.ok() && objection.empty()) return status;
  if (objection.empty())
    return Invalid("--size finds no layer that it may quantize to make the model smaller");
  std::optional<Search::Found> its;
  if (for_vllm != nullptr) {
    QD_ASSIGN_OR_RETURN(its, for_vllm->search().Smallest());
  }
  return Invalid("--size finds no scheme that the loaders take; for one, ", objection,
                 its && its->draft.CastsAny() ? "; with --for vllm it finds some"
                                              : "; --for none writes it for no loader");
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

absl::Status WarnIfVllmGains(ForVllm& for_vllm, double own, Fit& fit) {
  QD_ASSIGN_OR_RETURN(const auto its, for_vllm.search().BestIn(fit.limit));
  if (its && its->cost.error < kMuchBetter * own) {
    fit.warnings.push_back(absl::StrFormat(
        "with --for vllm, which lets other loaders fail, the forecast KL divergence is %.3g and "
        "not %.3g",
        its->cost.error, own));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Fit> FitToSize(const Model& model, const Target& target, const ErrorTable& table,
                              int64_t max_file_bytes) {
  QD_ASSIGN_OR_RETURN(const auto drafts, Drafts::Of(model, target));
  QD_ASSIGN_OR_RETURN(const Menu menu, Menu::Of(*drafts, table));
  Fit fit{.weights = WeightsIn(drafts->survey())};
  const SizeLimit size = target.size.value_or(SizeLimit{});
  fit.limit = size.bytes + BytesFor(size.bits, fit);
  // To cast it again could only add error.
  if (DeclaresQuantization(model) && FileBytesOf(model) <= fit.limit) {
    return Invalid(model.path.native(), " fits --size ", target.spec.size(), " as it is: it takes ",
                   FormatBytes(static_cast<double>(FileBytesOf(model))));
  }
  Search search(*drafts, menu, LoadersOf(*drafts), max_file_bytes);
  QD_ASSIGN_OR_RETURN(const std::optional<Search::Found> best, search.BestIn(fit.limit));
  QD_ASSIGN_OR_RETURN(const std::optional<Search::Found> smallest, search.Smallest());
  const auto for_vllm = ForVllm::Of(model, target, table, max_file_bytes);
  if (!smallest || !smallest->draft.CastsAny())
    return NoChoice(model, menu, search.first_objection(), for_vllm.get());
  if (!best) return TooSmall(target, fit, smallest->cost.bytes, for_vllm.get());
  if (!best->draft.CastsAny()) {
    return Invalid(model.path.native(), " fits --size ", target.spec.size(),
                   " unquantized: it takes ", FormatBytes(static_cast<double>(best->cost.bytes)));
  }
  Chosen chosen = *best->draft.target.chosen;
  if (!table.empty()) chosen.forecast_kl = best->cost.error;
  chosen.forecast_is_partial = std::ranges::any_of(best->draft.layers, [](const Layer& layer) {
    return layer.scheme &&
           std::ranges::count(Candidates(), layer.scheme->name(), &Scheme::name) == 0;
  });
  fit.chosen = std::make_shared<Chosen>(std::move(chosen));
  fit.bytes = best->cost.bytes;
  QD_RETURN_IF_ERROR(Describe(*drafts, menu, best->draft, fit));
  DrawCurve(search, smallest->cost, fit);
  if (for_vllm && !table.empty())
    QD_RETURN_IF_ERROR(WarnIfVllmGains(*for_vllm, best->cost.error, fit));
  return fit;
}

}  // namespace quantd
