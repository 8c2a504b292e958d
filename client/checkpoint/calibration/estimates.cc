#include "client/checkpoint/calibration/estimates.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "client/checkpoint/calibration/weight_row.h"
#include "client/checkpoint/model/names.h"
#include "re2/re2.h"

namespace quantd {
namespace {

// Over the usual size of what a projection, attention and an MLP's gating give. The last has the
// few huge values that a model parks on its first token.
constexpr float kCacheSpread = 64, kAttentionSpread = 1024, kMlpSpread = 16384;
constexpr float kLeastAttention = 64, kLeastMlp = 256;
// For routed experts, whose usual values lie further under their gain.
constexpr float kNarrowMlpSpread = 4096;
constexpr int64_t kSampledRows = 16;

using Leaves = std::array<std::string_view, 3>;

bool FollowsTheNorm(std::string_view leaf) {
  return leaf.starts_with("in_proj") ||
         IsAnyOf(leaf, {"q_proj", "k_proj", "v_proj", "qkv_proj", "q_a_proj", "kv_a_proj_with_mqa",
                        "gate_proj", "up_proj", "gate_up_proj", "w1", "w3"});
}

// The rows that are sampled are the stored ones. Where those are inputs, a few would be at the
// mercy of the norm's outliers, so each counts with the norm's mean square.
absl::StatusOr<float> SampledGain(const Step& matrix, std::span<const float> norm) {
  const auto* copy = matrix.As<Copy>();
  const bool inputs_first = copy != nullptr && copy->from.strides.transposed_rows != 0;
  const int64_t rows = matrix.wide_output().tensor.shape[inputs_first ? 1 : 0];
  double norm_squares = 0, squares = 0;
  for (const float weight : norm) norm_squares += double{weight} * weight;
  for (int64_t i = 0; i < kSampledRows; ++i) {
    const int64_t row = rows * i / kSampledRows;
    QD_ASSIGN_OR_RETURN(
        const std::vector<float> values,
        copy != nullptr ? ReadRow(copy->from, row) : ReadRow(*matrix.quantized_input(), row));
    for (size_t k = 0; k < values.size(); ++k) {
      const double share = inputs_first ? norm_squares / static_cast<double>(values.size())
                                        : double{norm[k]} * norm[k];
      squares += share * values[k] * values[k];
    }
  }
  return static_cast<float>(std::sqrt(squares / kSampledRows));
}

// The numbered module that holds this one, as one of a model's layers does.
std::string_view BlockOf(std::string_view module) {
  while (IsNumbered(module) && !IsNumber(LeafOf(module))) module = ModuleOf(module);
  return module;
}

float Largest(std::span<const float> values) {
  return values.empty() ? 0 : std::ranges::max(values);
}

// A norm's output cannot be larger than this.
float BoundOf(std::span<const float> norm) {
  return std::sqrt(static_cast<float>(norm.size())) * Largest(norm);
}

}  // namespace

Estimates::Estimates(const Model& model, const Architecture& architecture,
                     std::span<const TensorChoice> choices)
    : model_(model),
      // Where it is not known, a range that is too wide costs less than one that clips.
      plus_one_(!architecture.known() ||
                RE2::FullMatch(
                    architecture.table_types().back(),
                    ".*gemma.*|qwen3_(5|next).*|qwen4.*|nemotron|minimax_m3.*|muse_.*|step3p.*")) {
  for (const TensorChoice& choice : choices) weights_.emplace(choice.wide->name, choice.wide);
}

// Of a vector's elements. Empty if the model has none of that name.
absl::StatusOr<std::vector<float>> Estimates::Magnitudes(std::string_view name,
                                                         bool of_norm) const {
  const SourceTensor tensor = model_.Find(name);
  if (!tensor || tensor->shape.size() != 1 || !WideType(tensor->dtype)) return std::vector<float>();
  QD_ASSIGN_OR_RETURN(std::vector<float> values, tensor.ReadFloats());
  for (float& value : values) value = std::abs(value + (of_norm && plus_one_ ? 1.0F : 0.0F));
  return values;
}

// Empty unless the module's block starts with a norm that is known by its name.
absl::StatusOr<std::vector<float>> Estimates::NormBefore(std::string_view module, bool attention,
                                                         bool routed) const {
  const auto weight_of = [&](std::string_view norm) {
    return absl::StrCat(BlockOf(module), ".", norm, ".weight");
  };
  std::string name = weight_of("input_layernorm");
  if (!model_.Find(name)) return std::vector<float>();
  // The last that is there.
  for (const char* norm :
       {"post_attention_layernorm", "pre_mlp_layernorm", "pre_feedforward_layernorm",
        routed ? "pre_feedforward_layernorm_2" : ""}) {
    if (!attention && model_.Find(weight_of(norm))) name = weight_of(norm);
  }
  return Magnitudes(name, /*of_norm=*/true);
}

// The largest weight at each place of any norm of this width in a block, or in the one before,
// where a model that ends its blocks with a norm has it. Empty if there is none.
absl::StatusOr<std::vector<float>> Estimates::WidestNorm(std::string_view block,
                                                         int64_t width) const {
  static const RE2 is_norm(R"((?i)(norm|\bln)[^.]*\.weight$)");
  int number = 0;
  std::vector<float> widest;
  if (!absl::SimpleAtoi(LeafOf(block), &number)) return widest;
  for (const int own : {number - 1, number}) {
    const std::string start = absl::StrCat(ModuleOf(block), ".", own, ".");
    for (auto at = weights_.lower_bound(start);
         at != weights_.end() && at->first.starts_with(start); ++at) {
      if (at->second->wide_output().tensor.shape != Shape{width} ||
          !RE2::PartialMatch(at->first, is_norm))
        continue;
      QD_ASSIGN_OR_RETURN(const std::vector<float> norm, Magnitudes(at->first, /*of_norm=*/true));
      widest.resize(width);
      for (size_t i = 0; i < norm.size(); ++i) widest[i] = std::max(widest[i], norm[i]);
    }
  }
  return widest;
}

// The usual size of an output of the first of these matrices that is there, from a few of its rows.
// Zero if none is.
absl::StatusOr<float> Estimates::Gain(std::string_view parent,
                                      std::span<const std::string_view> leaves,
                                      std::span<const float> norm) const {
  for (const std::string_view leaf : leaves) {
    const auto found = weights_.find(absl::StrCat(parent, ".", leaf, ".weight"));
    if (found == weights_.end()) continue;
    const TensorEntry& matrix = found->second->wide_output().tensor;
    if (WideType(matrix.dtype) && matrix.shape.size() == 2 && matrix.shape[0] >= kSampledRows &&
        matrix.shape[1] == std::ssize(norm))
      return SampledGain(*found->second, norm);
  }
  return 0.0F;
}

// For the layers that have Llama's names. Zero for others.
absl::StatusOr<float> Estimates::ByNames(const Layer& layer, std::string_view module) const {
  const bool attention = !layer.routed && layer.info.role == Role::kAttention;
  QD_ASSIGN_OR_RETURN(const std::vector<float> norm,
                      NormBefore(layer.module, attention, layer.routed));
  if (norm.empty()) return 0.0F;
  const std::string_view leaf = LeafOf(module), parent = ModuleOf(module);
  if (FollowsTheNorm(leaf) && layer.columns == std::ssize(norm)) return BoundOf(norm);
  if (leaf == "o_proj") {
    QD_ASSIGN_OR_RETURN(const float values, Gain(parent, Leaves{"v_proj", "qkv_proj"}, norm));
    return values > 0 ? std::max(kAttentionSpread * values, kLeastAttention) : 0;
  }
  if (!IsDownProjection(leaf)) return 0.0F;
  QD_ASSIGN_OR_RETURN(const float gate,
                      Gain(parent, Leaves{"gate_proj", "gate_up_proj", "w1"}, norm));
  QD_ASSIGN_OR_RETURN(const float up, Gain(parent, Leaves{"up_proj", "gate_up_proj", "w3"}, norm));
  if (!(gate * up > 0)) return 0.0F;
  const float narrow = kNarrowMlpSpread * gate * up, wide = kMlpSpread * gate * up;
  return std::max(layer.routed ? std::clamp(kNvFp4Top, narrow, wide) : wide, kLeastMlp);
}

// The most that any norm or matrix nearby could give, of those whose shape fits the input.
absl::StatusOr<float> Estimates::ByShapes(const Layer& layer, std::string_view module) const {
  const std::string_view block = BlockOf(layer.module);
  const Shape& shape = weights_.at(absl::StrCat(module, ".weight"))->wide_output().tensor.shape;
  const int64_t outputs = shape[0], inputs = shape[1];
  QD_ASSIGN_OR_RETURN(const std::vector<float> own, WidestNorm(block, inputs));
  float range = std::max(RangeOfAScaleOfOne(layer.scheme.value().format), BoundOf(own));
  // Only a layer that gives the block's output is fed by another matrix.
  QD_ASSIGN_OR_RETURN(const std::vector<float> norm, WidestNorm(block, outputs));
  const bool ends_attention = IsAnyOf(LeafOf(module), {"o", "o_proj", "out_proj", "dense", "wo"});
  const bool attention = !layer.routed && layer.info.role == Role::kAttention;
  if (norm.empty() || (attention ? !ends_attention : !own.empty())) return range;
  const std::string start = absl::StrCat(layer.routed ? ModuleOf(module) : block, ".");
  for (auto at = weights_.lower_bound(start); at != weights_.end() && at->first.starts_with(start);
       ++at) {
    const TensorEntry& other = at->second->wide_output().tensor;
    if (other.shape.size() != 2 || other.shape[1] != outputs || other.shape[0] % inputs != 0 ||
        other.shape[0] < kSampledRows || !WideType(other.dtype) || ModuleOf(at->first) == module ||
        (!layer.routed && !ExpertsOf(ModuleOf(at->first)).empty()))
      continue;
    QD_ASSIGN_OR_RETURN(const float gain, SampledGain(*at->second, norm));
    range =
        std::max(range, attention ? kAttentionSpread * gain
                                  : (layer.routed ? kNarrowMlpSpread : kMlpSpread) * gain * gain);
  }
  return range;
}

absl::StatusOr<float> Estimates::OfInput(const Layer& layer, std::string_view module) const {
  QD_ASSIGN_OR_RETURN(const float range, ByNames(layer, module));
  return range > 0 ? range : ByShapes(layer, module);
}

absl::StatusOr<float> Estimates::OfCache(std::string_view module, size_t side) const {
  // Rotating a pair of keys makes the larger grow by at most this.
  const float turn = side == 0 ? std::numbers::sqrt2_v<float> : 1;
  const std::string_view letter = side == 0 ? "k" : "v";
  for (const std::string& name : {absl::StrCat(letter, "_norm"), std::string("kv_a_layernorm")}) {
    QD_ASSIGN_OR_RETURN(const std::vector<float> norm,
                        Magnitudes(absl::StrCat(module, ".", name, ".weight"), /*of_norm=*/true));
    if (!norm.empty()) return turn * BoundOf(norm);
  }
  const std::string projection = absl::StrCat(letter, "_proj");
  QD_ASSIGN_OR_RETURN(const std::vector<float> norm,
                      NormBefore(module, /*attention=*/true, /*routed=*/false));
  QD_ASSIGN_OR_RETURN(const float gain, Gain(module, Leaves{projection, "qkv_proj"}, norm));
  QD_ASSIGN_OR_RETURN(
      const std::vector<float> bias,
      Magnitudes(absl::StrCat(module, ".", projection, ".bias"), /*of_norm=*/false));
  return turn * (kCacheSpread * gain + Largest(bias));
}

}  // namespace quantd
