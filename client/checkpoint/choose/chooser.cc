#include "client/checkpoint/choose/chooser.h"

#include <algorithm>
#include <set>

#include "base/status_macros.h"
#include "client/checkpoint/choose/layers.h"
#include "client/checkpoint/loaders/description.h"
#include "client/checkpoint/model/types.h"

namespace quantd {
namespace {

// Activations are declared for a format as a whole.
Inputs InputsFor(const Draft& draft, Format format) {
  Inputs inputs = draft.target.dialect->store(format)->usual_inputs;
  if (draft.target.dialect != &kCompressedTensors) return inputs;
  for (const Layer& layer : draft.layers) {
    if (!layer.scheme || layer.scheme->format.index != format.index) continue;
    if (!layer.SplitsIntoGroups(format)) return Inputs::kWide;
    // The engines' kernels for experts scale both sides alike.
    if (layer.routed && format.is<Fp8Tensor>()) inputs = Inputs::kDynamicByTensor;
  }
  return inputs;
}

// That which the config gives to every linear layer that it does not name.
Scheme UsualScheme(const Draft& draft) {
  std::optional<Scheme> usual;
  const std::optional<Scheme>& asked = draft.target.usual.scheme;
  int best = -1;
  for (const Layer& layer : draft.layers) {
    if (!layer.scheme) continue;
    const int fit = asked && asked->name() == layer.scheme->name()
                        ? 2
                        : static_cast<int>(layer.info.role == Role::kAttention);
    if (fit > best) best = fit, usual = layer.scheme;
  }
  const Format format = draft.target.Leading();
  return usual.value_or(
      Scheme{format, draft.target.dialect->store(format).value_or(Storage{}).usual_inputs});
}

}  // namespace

std::optional<Reason> ObstacleOf(Kind kind) {
  switch (kind) {
    case Kind::kLinear:
    case Kind::kStack:
      return std::nullopt;
    case Kind::kGate:
      return Reason::kGate;
    case Kind::kRouter:
      return Reason::kRouter;
    case Kind::kHead:
      return Reason::kHead;
    case Kind::kTied:
      return Reason::kTied;
    case Kind::kEmbedding:
      return Reason::kEmbedding;
    case Kind::kNorm:
      return Reason::kNorm;
    case Kind::kTower:
      return Reason::kTower;
    case Kind::kDraft:
      return Reason::kDraft;
    case Kind::kConv1d:
      return Reason::kConv1d;
    case Kind::kOther:
      break;
  }
  return Reason::kNotLinear;
}

int64_t Draft::QuantizedBytes() const {
  int64_t bytes = 0;
  for (const Layer& layer : layers) bytes += layer.scheme ? layer.bytes : 0;
  return bytes;
}

bool Draft::CastsAny() const {
  return std::ranges::any_of(
      outcomes, [](const Outcome& outcome) { return std::holds_alternative<ToCast>(outcome); });
}

Chooser::Chooser(const Model& model, const Architecture& architecture, std::vector<Layer> layers,
                 std::vector<LayerFacts> facts)
    : model_(model),
      architecture_(architecture),
      layers_(std::move(layers)),
      facts_(std::move(facts)),
      views_(ViewsOf(architecture, layers_)) {
  std::map<std::string, size_t> named;
  for (size_t layer = 0; std::string& name : FusedSets(layers_, views_)) {
    const size_t index =
        name.empty() ? sets_.size() : named.try_emplace(name, sets_.size()).first->second;
    if (index == sets_.size()) sets_.push_back({std::move(name), {}, facts_[layer].stored});
    if (sets_[index].stored != facts_[layer].stored) sets_[index].stored.reset();
    sets_[index].layers.push_back(layer++);
    set_of_.push_back(index);
  }
  // A gate that is fused with linear layers must not hold them all back.
  const auto linear = [&](size_t layer) { return layers_[layer].info.kind == Kind::kLinear; };
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    if (facts_[layer].obstacle == Reason::kGate && std::ranges::any_of(SetOf(layer).layers, linear))
      facts_[layer].obstacle.reset();
  }
}

absl::Status Chooser::CheckSettings(const Target& target) const {
  for (const FusedSet& set : sets_) {
    std::optional<size_t> first;
    for (const size_t layer : set.layers) {
      if (facts_[layer].obstacle) continue;
      if (!first) first = layer;
      QD_RETURN_IF_ERROR(
          CheckOneScheme(layers_[*first].module, target.SettingAt(facts_[*first].setting),
                         layers_[layer].module, target.SettingAt(facts_[layer].setting)));
    }
  }
  return absl::OkStatus();
}

std::optional<Scheme> Chooser::SchemeFor(size_t layer, const Target& target) const {
  const Setting& setting = target.SettingAt(facts_[layer].setting);
  if (!setting.any_fp8) return setting.scheme;
  // Of that dialect's FP8, both engines take only this.
  if (target.dialect == &kModelOpt) return Scheme{FormatOf<Fp8Tensor>()};
  const std::optional<Scheme>& stored = SetOf(layer).stored;
  return Scheme{stored && stored->format->element_bits == 8 ? stored->format : FormatOf<Fp8Row>()};
}

std::optional<Reason> Chooser::ObstacleTo(size_t layer, const Dialect& dialect,
                                          Format format) const {
  const Layer& own = layers_[layer];
  const bool interleaved =
      !own.stacks.empty() && architecture_.stacking() == Stacking::kInterleaved;
  if ((&dialect == &kGptOss) != interleaved)
    return interleaved ? Reason::kOwnDialectOnly : Reason::kNotExperts;
  if (!format->ragged && !own.SplitsIntoGroups(format)) {
    if (format->region_columns == 128) return Reason::kColumns128;
    return format->region_columns == 16 ? Reason::kColumns16 : Reason::kColumns32;
  }
  if (own.info.float8_at_least && !format->fp8()) return Reason::kForLoader;
  return std::nullopt;
}

bool Chooser::CanPass(const FusedSet& set, const Dialect& dialect) const {
  return set.stored &&
         !dialect.store(set.stored->format).value_or(Storage{.read_only = true}).read_only &&
         std::ranges::none_of(set.layers, [&](size_t layer) {
           return ObstacleTo(layer, dialect, set.stored->format).has_value();
         });
}

// One member's obstacle holds for the whole set.
Outcome Chooser::Decide(const FusedSet& set, const Draft& draft,
                        std::span<const Reason> passing) const {
  std::optional<Reason> first;
  for (const size_t layer : set.layers) {
    const std::optional<Reason> obstacle = draft.obstacles[layer];
    if (std::ranges::count(passing, obstacle) > 0 && CanPass(set, *draft.target.dialect))
      return ToPass{*set.stored, obstacle};
    if (!first) first = obstacle;
  }
  if (first) return ToLeave{*first};
  return ToCast{*SchemeFor(set.layers[0], draft.target)};
}

Draft Chooser::Choose(const Target& target, std::span<const Reason> passing) const {
  Draft draft{.target = target, .layers = layers_, .dtype = DefaultType(model_)};
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    const std::optional<Scheme> scheme = SchemeFor(layer, target);
    std::optional<Reason>& obstacle = draft.obstacles.emplace_back(facts_[layer].obstacle);
    if (!obstacle)
      obstacle = scheme ? ObstacleTo(layer, *target.dialect, scheme->format) : Reason::kSetToKeep;
    draft.layers[layer].global_scale.reset();
  }
  for (const FusedSet& set : sets_) draft.outcomes.push_back(Decide(set, draft, passing));
  Describe(draft);
  // transformers restores these formats to BF16, whatever type the rest of the model has.
  if (target.dialect == &kCompressedTensors && !target.audience.engines_only() &&
      std::ranges::any_of(draft.layers, [](const Layer& layer) {
        return layer.scheme && !layer.scheme->format->float_scales();
      }))
    draft.dtype = DType::kBf16;
  return draft;
}

Draft Chooser::Without(Draft draft, std::span<const size_t> layers) const {
  for (const size_t layer : layers) {
    if (std::holds_alternative<ToCast>(draft.outcomes[set_of_[layer]]))
      draft.obstacles[layer] = Reason::kForLoader;
  }
  for (const size_t layer : layers)
    draft.outcomes[set_of_[layer]] = Decide(SetOf(layer), draft, {});
  Describe(draft);
  return draft;
}

Outcome Chooser::OutcomeOf(const Draft& draft, size_t layer) const {
  const Outcome& outcome = draft.outcomes[set_of_[layer]];
  const Reason reason = draft.obstacles[layer].value_or(Reason::kFused);
  if (std::holds_alternative<ToLeave>(outcome)) return ToLeave{reason};
  const Scheme& scheme = *draft.layers[layer].scheme;
  if (std::holds_alternative<ToPass>(outcome)) return ToPass{scheme, reason};
  return ToCast{scheme};
}

// Gives the layers their sets' schemes, with the activations that the config can declare, and
// writes that config.
void Chooser::Describe(Draft& draft) const {
  for (size_t i = 0; i < layers_.size(); ++i) {
    Layer& layer = draft.layers[i];
    layer.scheme = SchemeOf(draft.outcomes[set_of_[i]]);
    if (!layer.scheme) layer.odd_parts.clear();
  }
  std::map<uint8_t, Inputs> inputs;
  for (Layer& layer : draft.layers) {
    if (!layer.scheme || layer.scheme->w4a4()) continue;
    const Format format = layer.scheme->format;
    if (!inputs.contains(format.index)) inputs[format.index] = InputsFor(draft, format);
    layer.scheme->inputs = inputs[format.index];
  }
  Description description = DescriptionOf(architecture_, draft.layers, views_, UsualScheme(draft));
  description.kv_cache = draft.target.kv_cache();
  const Dialect& dialect = *draft.target.dialect;
  draft.declared = dialect.read(dialect.describe(description, draft.files)).value();
}

std::vector<Fault> Chooser::Judge(const Draft& draft, Loader loader, int64_t ranks) const {
  return quantd::Judge({model_, architecture_, draft.layers, &draft.declared, draft.dtype, ranks},
                       views_[static_cast<size_t>(loader)]);
}

}  // namespace quantd
