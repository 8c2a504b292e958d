#include "client/checkpoint/choose/chooser.h"

#include <algorithm>
#include <set>

#include "client/checkpoint/choose/layers.h"
#include "client/checkpoint/loaders/description.h"
#include "client/checkpoint/choose/wishes.h"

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

Reason ReasonFor(Kind kind) {
  switch (kind) {
    case Kind::kLinear:
    case Kind::kStack:
      return Reason::kNone;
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

Drafter::Drafter(const Model& model, const Architecture& architecture, std::vector<Layer> layers,
                 std::vector<Given> given)
    : model_(model),
      architecture_(architecture),
      layers_(std::move(layers)),
      given_(std::move(given)),
      views_(ViewsOf(architecture, layers_)),
      sets_(FusedSets(layers_, views_)) {
  // A gate that is fused with linear layers must not keep them all.
  std::set<std::string_view> with_linear;
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (layers_[i].info.kind == Kind::kLinear && !sets_[i].empty()) with_linear.insert(sets_[i]);
  }
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (given_[i].reason == Reason::kGate && with_linear.contains(sets_[i]))
      given_[i].reason = Reason::kNone;
  }
  // A set can stay as it is stored only as a whole.
  std::map<std::string_view, std::optional<Scheme>> stored;
  for (size_t i = 0; i < layers_.size(); ++i) {
    std::optional<Scheme>& common = stored.try_emplace(sets_[i], given_[i].stored).first->second;
    if (common != given_[i].stored) common.reset();
  }
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (!sets_[i].empty()) given_[i].stored = stored[sets_[i]];
  }
}

Wish Drafter::WishFor(size_t layer, const Target& target) const {
  return target.settings.empty() ? target.usual : given_[layer].wish.value_or(target.usual);
}

absl::Status Drafter::CheckSettings(const Target& target) const {
  std::map<std::string_view, size_t> firsts;
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (sets_[i].empty() || given_[i].reason != Reason::kNone) continue;
    const size_t first = firsts.try_emplace(sets_[i], i).first->second;
    if (WishFor(first, target) != WishFor(i, target))
      return SplitsFusedSet(layers_[first].module, WishFor(first, target), layers_[i].module,
                            WishFor(i, target));
  }
  return absl::OkStatus();
}

std::optional<Scheme> Drafter::SchemeFor(size_t layer, const Target& target) const {
  const Wish wish = WishFor(layer, target);
  if (!wish.any_fp8) return wish.scheme;
  // Of that dialect's FP8, both engines take only this.
  if (target.dialect == &kModelOpt) return Scheme{FormatOf<Fp8Tensor>()};
  const std::optional<Scheme>& stored = given_[layer].stored;
  return Scheme{stored && stored->format->element_bits == 8 ? stored->format : FormatOf<Fp8Row>()};
}

Reason Drafter::ReasonAgainst(size_t layer, const Dialect& dialect, Format format) const {
  const Layer& own = layers_[layer];
  const bool interleaved =
      !own.stacks.empty() && architecture_.stacking() == Stacking::kInterleaved;
  if ((&dialect == &kGptOss) != interleaved)
    return interleaved ? Reason::kOwnDialectOnly : Reason::kNotExperts;
  if (!format->ragged && !own.SplitsIntoGroups(format)) {
    if (format->region_columns == 128) return Reason::kColumns128;
    return format->region_columns == 16 ? Reason::kColumns16 : Reason::kColumns32;
  }
  return own.info.float8_at_least && !format->fp8() ? Reason::kForLoader : Reason::kNone;
}

Draft Drafter::For(const Target& target, const Audience& audience,
                   std::span<const Reason> leave) const {
  Draft draft{.target = target, .layers = layers_, .dtype = DefaultType(model_)};
  for (size_t i = 0; i < layers_.size(); ++i) {
    const std::optional<Scheme> scheme = SchemeFor(i, target);
    Reason& reason = draft.reasons.emplace_back(given_[i].reason);
    if (reason == Reason::kNone)
      reason = scheme ? ReasonAgainst(i, *target.dialect, scheme->format) : Reason::kSetToKeep;
    draft.layers[i].scheme = reason == Reason::kNone ? scheme : std::nullopt;
    draft.layers[i].global_scale.reset();
  }
  Leave(draft, leave);
  Settle(draft);
  // transformers restores these formats to BF16, whatever type the rest of the model has.
  if (target.dialect == &kCompressedTensors && !audience.engines_only() &&
      std::ranges::any_of(draft.layers, [](const Layer& layer) {
        return layer.scheme && !layer.scheme->format->float_scales();
      }))
    draft.dtype = DType::kBf16;
  return draft;
}

void Drafter::Leave(Draft& draft, std::span<const Reason> leave) const {
  const auto left = [&](size_t i) { return std::ranges::count(leave, draft.reasons[i]) > 0; };
  std::set<std::string_view> left_sets;
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (left(i) && !sets_[i].empty()) left_sets.insert(sets_[i]);
  }
  const Dialect& dialect = *draft.target.dialect;
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (!left(i) && !left_sets.contains(sets_[i])) continue;
    if (draft.reasons[i] == Reason::kNone) draft.reasons[i] = Reason::kFused;
    const std::optional<Scheme>& stored = given_[i].stored;
    const bool held =
        stored && !dialect.store(stored->format).value_or(Storage{.read_only = true}).read_only &&
        ReasonAgainst(i, dialect, stored->format) == Reason::kNone;
    draft.layers[i].scheme = held ? stored : std::nullopt;
  }
}

Draft Drafter::Keeping(Draft draft, std::span<const size_t> layers) const {
  for (const size_t layer : layers) {
    draft.layers[layer].scheme.reset();
    if (draft.reasons[layer] == Reason::kNone) draft.reasons[layer] = Reason::kForLoader;
  }
  Settle(draft);
  return draft;
}

// Keeps what is fused with a kept layer, and writes the config.
void Drafter::Settle(Draft& draft) const {
  std::set<std::string_view> kept_sets;
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (!draft.layers[i].scheme && !sets_[i].empty()) kept_sets.insert(sets_[i]);
  }
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (kept_sets.contains(sets_[i])) draft.layers[i].scheme.reset();
    if (draft.layers[i].scheme) continue;
    draft.layers[i].odd_parts.clear();
    if (draft.reasons[i] == Reason::kNone) draft.reasons[i] = Reason::kFused;
  }
  std::map<uint8_t, Inputs> inputs;
  for (Layer& layer : draft.layers) {
    if (!layer.scheme || layer.scheme->w4a4()) continue;
    const Format format = layer.scheme->format;
    if (!inputs.contains(format.index)) inputs[format.index] = InputsFor(draft, format);
    layer.scheme->inputs = inputs[format.index];
  }
  Selection selection = SelectionOf(architecture_, draft.layers, views_, UsualScheme(draft));
  selection.kv_cache = draft.target.kv_cache();
  const Dialect& dialect = *draft.target.dialect;
  draft.declared = dialect.read(dialect.describe(selection, draft.files)).value();
}

std::vector<Fault> Drafter::Judge(const Draft& draft, Loader loader, int64_t ranks) const {
  return quantd::Judge({model_, architecture_, draft.layers, &draft.declared, draft.dtype, ranks},
                       views_[static_cast<size_t>(loader)]);
}

}  // namespace quantd
