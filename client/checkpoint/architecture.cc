#include "client/checkpoint/architecture.h"

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace quantd {
namespace {

using Names = std::initializer_list<std::string_view>;

bool OneOf(std::string_view name, Names names) {
  return std::ranges::find(names, name) != names.end();
}

std::vector<std::string_view> Parts(std::string_view module) { return absl::StrSplit(module, '.'); }

}  // namespace

Architecture::Architecture(const Model& model)
    : model_type_(Text(Member(model.config, "model_type"))),
      vocabulary_(Count(model.Setting("vocab_size"))) {}

bool Architecture::known() const {
  return OneOf(model_type_, {"llama",     "mistral",     "mixtral",     "qwen2",    "qwen3",
                             "qwen2_moe", "qwen3_moe",   "gemma",       "gemma2",   "gemma3_text",
                             "phi",       "phi3",        "olmo",        "olmo2",    "granite",
                             "smollm3",   "deepseek_v2", "deepseek_v3", "gpt_neox", "bert"});
}

std::string_view Architecture::Tower(std::string_view module) {
  for (const std::string_view part : Parts(module)) {
    if (OneOf(part, {"visual", "vision_tower", "vision_model", "multi_modal_projector",
                     "mm_projector", "audio_tower"}))
      return part;
  }
  return {};
}

std::string_view Architecture::ReasonToKeep(std::string_view module, const Shape& shape) const {
  const std::vector<std::string_view> parts = Parts(module);
  const std::string_view leaf = parts.back();
  const auto under = [&](Names names) {
    return std::ranges::any_of(parts, [&](std::string_view part) { return OneOf(part, names); });
  };

  if (!Tower(module).empty()) return "vision or audio module";
  if (absl::StrContainsIgnoreCase(module, "embed") && leaf != "embed_out") return "embedding";
  if (OneOf(leaf, {"wte", "wpe", "shared", "relative_attention_bias"}) || leaf.ends_with("_emb"))
    return "embedding";
  if (under({"lm_head", "score", "classifier", "cls", "pooler", "qa_outputs"}) ||
      OneOf(leaf, {"output_layer", "embed_out", "head"}) ||
      (parts.size() <= 2 && OneOf(leaf, {"output", "proj_out"}))) {
    return "output head";
  }
  if (absl::EndsWithIgnoreCase(leaf, "norm")) return "norm";
  if (under({"router"}) || OneOf(leaf, {"gate", "shared_expert_gate"})) return "router";
  if (OneOf(leaf, {"conv1d", "in_proj_a", "in_proj_b", "weights_proj"}) ||
      leaf.ends_with("_latent_proj"))
    return "small gate or projection";
  if (under({"mtp", "eh_proj"})) return "draft layer";
  // These models store [in, out]. Others use the same names for true linear layers.
  if (OneOf(model_type_, {"gpt2", "openai-gpt", "imagegpt", "decision_transformer"}) &&
      OneOf(leaf, {"c_attn", "q_attn", "c_proj", "c_fc"})) {
    return "Conv1D layer, which loaders do not decompress";
  }
  // A layer of a stack has a number in its name; a table with a row for each token has none.
  const bool in_stack = std::ranges::any_of(parts, [](std::string_view part) {
    return part.find_first_not_of("0123456789") == std::string_view::npos;
  });
  if (!in_stack && shape[0] == vocabulary_) return "embedding";
  return {};
}

std::string Architecture::FusedSet(std::string_view module) {
  static const std::vector<std::vector<std::string_view>> sets = {
      {"q_proj", "k_proj", "v_proj"},
      {"gate_proj", "up_proj"},
      {"w1", "w3"},
      {"q_a_proj", "kv_a_proj_with_mqa"},
      {"wq_a", "wkv_a_with_mqa"},
      {"in_proj_qkv", "in_proj_z"},
      {"in_proj_b", "in_proj_a"},
      {"to_q", "to_k", "to_v"},
      {"wq", "wk", "wv"},
      {"query", "key", "value"},
      {"q", "k", "v"},
      {"wi_0", "wi_1"}};
  const std::string_view leaf = Parts(module).back();
  for (const auto& set : sets) {
    if (std::ranges::find(set, leaf) != set.end())
      return absl::StrCat(module.substr(0, module.size() - leaf.size()), "{",
                          absl::StrJoin(set, ","), "}");
  }
  return "";
}

}  // namespace quantd
