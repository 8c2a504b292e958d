#include "client/checkpoint/calibration/ranges.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "base/status_macros.h"
#include "client/checkpoint/calibration/statistics.h"
#include "client/checkpoint/calibration/weight_row.h"
#include "client/checkpoint/model/names.h"
#include "re2/re2.h"

namespace quantd {
namespace {

// Over a measured maximum, which other text will pass.
constexpr float kHeadroom = 4;
// Over the usual size of what attention and an MLP's gating give. The latter has the few huge
// values that a model parks on its first token.
constexpr float kAttentionSpread = 1024, kMlpSpread = 16384;
constexpr float kLeastAttention = 64, kLeastMlp = 256;
// For those that cannot afford as much room: FP8, which has one scale for every element, and routed
// experts, whose usual values lie further under their gain.
constexpr float kNarrowMlpSpread = 4096;
constexpr int64_t kSampledRows = 16;

bool IsAnyOf(std::string_view leaf, std::initializer_list<std::string_view> leaves) {
  return std::ranges::count(leaves, leaf) > 0;
}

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

}  // namespace

std::vector<std::string> CachingModules(const Model& model, std::span<const Layer> layers) {
  std::set<std::string> modules;
  for (const Layer& layer : layers) {
    const std::string parent(ModuleOf(layer.module));
    // Linear attention has a decay, and a state in place of a cache.
    if (layer.info.kind == Kind::kLinear && layer.info.role == Role::kAttention &&
        IsAnyOf(LeafOf(layer.module),
                {"k_proj", "qkv_proj", "kv_b_proj", "query_key_value", "Wqkv", "wqkv"}) &&
        !model.Find(parent + ".A_log") && !model.Find(parent + ".dt_bias") &&
        !model.Find(parent + ".output_gate.weight") && LeafOf(parent) != "indexer")
      modules.insert(parent);
  }
  return {modules.begin(), modules.end()};
}

Ranges::Ranges(const Model& model, const Architecture& architecture,
               std::span<const TensorChoice> choices, const Statistics* statistics)
    : model_(model),
      statistics_(statistics),
      // Where it is not known, a range that is too wide costs less than one that clips.
      plus_one_(!architecture.known() ||
                RE2::FullMatch(
                    architecture.table_types().back(),
                    ".*gemma.*|qwen3_(5|next).*|qwen4.*|nemotron|minimax_m3.*|muse_.*|step3p.*")) {
  for (const TensorChoice& choice : choices) weights_.emplace(choice.wide->name, choice.wide);
}

// Empty unless the layer's block starts with a norm that is known by its name.
absl::StatusOr<std::vector<float>> Ranges::NormBefore(const Layer& layer) const {
  std::string_view block = layer.module;
  while (IsNumbered(block) && !IsNumber(LeafOf(block))) block = ModuleOf(block);
  const auto find = [&](std::string_view name) {
    const SourceTensor tensor = model_.Find(absl::StrCat(block, ".", name, ".weight"));
    return tensor && tensor->shape.size() == 1 && WideType(tensor->dtype) ? tensor : SourceTensor{};
  };
  SourceTensor norm = find("input_layernorm");
  if (!norm) return std::vector<float>();
  if (layer.routed || layer.info.role != Role::kAttention) {
    // The last that is there.
    for (const char* name :
         {"post_attention_layernorm", "pre_mlp_layernorm", "pre_feedforward_layernorm",
          layer.routed ? "pre_feedforward_layernorm_2" : ""}) {
      if (find(name)) norm = find(name);
    }
  }
  QD_ASSIGN_OR_RETURN(std::vector<float> weights, norm.ReadFloats());
  for (float& weight : weights) weight = std::abs(weight + (plus_one_ ? 1.0F : 0.0F));
  return weights;
}

// The usual size of an output of the first of these matrices that is there, from a few of its rows.
// Zero if none is.
absl::StatusOr<float> Ranges::Gain(std::string_view parent,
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

// Zero if nothing is known.
absl::StatusOr<float> Ranges::Estimate(const Layer& layer, std::string_view module) const {
  using Leaves = std::array<std::string_view, 3>;
  QD_ASSIGN_OR_RETURN(const std::vector<float> norm, NormBefore(layer));
  if (norm.empty()) return 0.0F;
  const std::string_view leaf = LeafOf(module), parent = ModuleOf(module);
  // A norm's output cannot be larger than this.
  if (FollowsTheNorm(leaf) && layer.columns == std::ssize(norm))
    return std::sqrt(static_cast<float>(norm.size())) * std::ranges::max(norm);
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
  if (layer.scheme->format->fp8()) return std::max(narrow, kLeastMlp);
  return std::max(layer.routed ? std::clamp(kNvFp4Top, narrow, wide) : wide, kLeastMlp);
}

absl::StatusOr<float> Ranges::OfInput(const Layer& layer, std::string_view module) {
  const bool inner = layer.routed && IsDownProjection(LeafOf(module));
  float& amax = known_[{&layer, inner}];
  if (amax > 0) return amax;
  if (statistics_ != nullptr) amax = kHeadroom * statistics_->Amax(module);
  if (!std::isnormal(amax)) {
    QD_ASSIGN_OR_RETURN(amax, Estimate(layer, module));
  }
  // A scale of one, as NVIDIA's releases have.
  if (!std::isnormal(amax * amax)) amax = layer.scheme->format->fp8() ? E4M3::kLargest : kNvFp4Top;
  return amax;
}

std::optional<float> Ranges::KvScale(std::string_view module, size_t side) const {
  if (statistics_ == nullptr) return std::nullopt;
  float amax = statistics_->KvAmax(module, side);
  // MLA caches the input of this projection, beside a part of the keys, under one scale.
  if (const float latent = statistics_->Amax(absl::StrCat(module, ".kv_b_proj")); latent > 0)
    amax = std::max(latent, statistics_->KvAmax(module, 0));
  return std::isnormal(amax) ? std::optional(kHeadroom * amax / E4M3::kLargest) : std::nullopt;
}

}  // namespace quantd
