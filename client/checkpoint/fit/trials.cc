#include "client/checkpoint/fit/trials.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "base/source_fault.h"
#include "base/status_macros.h"
#include "client/checkpoint/fit/drafts.h"
#include "client/checkpoint/model/names.h"

namespace quantd {
namespace {

struct Trial {
  Step step;
  // The cast's noise, times `weight`, is added to this.
  double* error;
  double weight;
};

// One that leaves no layer out.
absl::StatusOr<Target> WidestTarget() {
  v1::QuantizeSpec spec;
  spec.set_size("4bits");
  spec.add_loaders(NameOf(Loader::kVllm));
  return Target::Parse(spec);
}

// Has the cast weigh its rows, and gives what turns its noise into a divergence. That is zero if no
// gradient reached it.
absl::StatusOr<double> Weigh(const Statistics& statistics, Step& step) {
  auto& quantize = std::get<Quantize>(step.action);
  const int64_t rows = quantize.cast.window.rows;
  const SourceTensor weights = statistics.RowWeights(ModuleOf(step.name), rows);
  if (!quantize.statistics || !weights) return 0;
  const double half = quantize.statistics->mean / 2;
  if (weights->shape == Shape{rows}) {
    quantize.cast.options.row_weights = true;
    quantize.statistics->row_weights = weights;
    return half;
  }
  QD_ASSIGN_OR_RETURN(const std::vector<float> values, weights.ReadFloats());
  return values.size() == 1 ? half * values[0] : 0;
}

// Devices sum in different orders, and should make the same choices.
double Rounded(double error) {
  return std::strtod(absl::StrFormat("%.4g", error).c_str(), nullptr);
}

}  // namespace

absl::StatusOr<ErrorTable> MeasureErrors(const Model& model, const Statistics& statistics,
                                         const Measure& measure) {
  QD_ASSIGN_OR_RETURN(const Target target, WidestTarget());
  QD_ASSIGN_OR_RETURN(const auto drafts, Drafts::Of(model, target));
  ErrorTable table;
  // A tensor's trials are neighbours, so that it is read from storage once.
  std::map<std::string, std::vector<Trial>> of_tensors;
  for (const Scheme& scheme : Candidates()) {
    const Draft draft = drafts->Throughout(scheme);
    QD_ASSIGN_OR_RETURN(auto steps, drafts->StepsOf(draft, &statistics));
    for (auto& [step, layer] : steps) {
      if (!layer || !draft.layers[*layer].scheme) continue;
      double& error = table.layers[draft.layers[*layer].module][std::string(scheme.format->name)];
      if (!step.Quantizes()) continue;
      QD_ASSIGN_OR_RETURN(const double weight, Weigh(statistics, step));
      if (weight > 0) of_tensors[step.name].push_back({step, &error, weight});
    }
  }
  Plan plan{.weights = true};
  for (auto& [name, trials] : of_tensors) {
    for (Trial& trial : trials) plan.steps.push_back(std::move(trial.step));
  }
  QD_ASSIGN_OR_RETURN(const std::vector<CastError> errors, measure(plan));
  for (auto error = errors.begin(); const auto& [name, trials] : of_tensors) {
    for (const Trial& trial : trials) {
      *trial.error += trial.weight * (error++)->noise;
      if (!std::isfinite(*trial.error))
        return SourceFault("tensor ", name, " has values too large to measure its error");
    }
  }
  for (auto& [module, of_layer] : table.layers) {
    for (auto& [format, error] : of_layer) error = Rounded(error);
  }
  std::erase_if(table.layers, [](const auto& layer) {
    return std::ranges::all_of(layer.second, [](const auto& one) { return one.second == 0; });
  });
  if (table.empty())
    return Invalid("no gradient reached a layer that can be quantized, so --size cannot choose");
  return table;
}

}  // namespace quantd
