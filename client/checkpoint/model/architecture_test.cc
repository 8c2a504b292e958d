#include "client/checkpoint/model/architecture.h"

#include "base/testing.h"
#include "client/checkpoint/model/names.h"

namespace quantd {
namespace {

using testing::ElementsAre;

// `others` are the model's other tensors.
ModuleInfo Describe(const std::string& model_type, const std::string& module,
                    const Shape& shape = {64, 64}, const std::vector<std::string>& others = {}) {
  Model model{.config = {{"model_type", model_type}, {"vocab_size", 1000}}};
  for (const std::string& name : others) model.tensors[name] = {};
  return Architecture(model).Describe(module, shape);
}

TEST(ArchitectureTest, GuessesLinearLayers) {
  for (const char* module :
       {"model.layers.0.mlp.gate_proj", "model.layers.0.mlp.gate_up_proj",
        "model.layers.0.block_sparse_moe.experts.1.w1", "encoder.layer.0.output.dense",
        "model.layers.0.mlp.c_fc", "encoder.block.0.layer.0.SelfAttention.q"}) {
    EXPECT_EQ(Describe("novel", module).kind, Kind::kLinear) << module;
    EXPECT_TRUE(Describe("novel", module).guessed) << module;
  }
  EXPECT_EQ(Describe("novel", "model.layers.0.mlp.up_proj", {1000, 64}).kind, Kind::kLinear);
}

TEST(ArchitectureTest, GuessesTheRest) {
  for (const auto& [module, kind] : std::initializer_list<std::pair<std::string, Kind>>{
           {"model.embed_tokens", Kind::kEmbedding},
           {"shared", Kind::kEmbedding},
           {"lm_head", Kind::kHead},
           {"output", Kind::kHead},
           {"embed_out", Kind::kHead},
           {"model.layers.0.mlp.gate", Kind::kRouter},
           {"model.layers.0.mlp.router.layer", Kind::kRouter},
           {"model.layers.0.mlp.shared_expert_gate", Kind::kRouter},
           {"model.layers.0.self_attn.q_norm", Kind::kNorm},
           {"model.visual.blocks.0.attn.qkv", Kind::kTower},
           {"model.language_model.mtp.layers.0.mlp.up_proj", Kind::kDraft},
           {"mtp.fc", Kind::kDraft}}) {
    EXPECT_EQ(Describe("novel", module).kind, kind) << module;
  }
  EXPECT_EQ(Describe("novel", "model.token_table", {1000, 64}).kind, Kind::kEmbedding);
}

TEST(ArchitectureTest, GuessesFromTheOtherTensors) {
  EXPECT_EQ(Describe("novel", "a.b.0.ff.chooser", {64, 64}, {"a.b.0.ff.experts.0.w1.weight"}).kind,
            Kind::kRouter);
  EXPECT_EQ(Describe("novel", "a.b.7.mlp.up_proj", {64, 64}, {"a.b.7.eh_proj.weight"}).kind,
            Kind::kDraft);
  EXPECT_EQ(Describe("novel", "bridge.1", {64, 64}, {"llm.layers.0.mlp.up_proj.weight"}).kind,
            Kind::kTower);
}

TEST(ArchitectureTest, KnowsWhatNamesDoNotTell) {
  EXPECT_EQ(Describe("gpt2", "h.0.mlp.c_fc").kind, Kind::kConv1d);
  EXPECT_EQ(Describe("internvl_chat", "mlp1.3").kind, Kind::kTower);
  EXPECT_TRUE(Describe("nomic_bert", "encoder.layers.0.attn.Wqkv").reshaped);
  const ModuleInfo stack =
      Describe("granitemoe", "model.layers.3.block_sparse_moe.input_linear", {2, 256, 128});
  EXPECT_EQ(stack.kind, Kind::kStack);
  EXPECT_EQ(stack.holds, "gate_up_proj");
}

TEST(ArchitectureTest, KnowsRoles) {
  for (const char* type : {"deepseek_v3", "novel"}) {
    for (const auto& [module, role] : std::initializer_list<std::pair<std::string, Role>>{
             {"self_attn.kv_b_proj", Role::kAttention},
             {"mlp.down_proj", Role::kMlp},
             {"mlp.experts.5.up_proj", Role::kExperts},
             {"mlp.shared_experts.up_proj", Role::kSharedExperts}}) {
      EXPECT_EQ(Describe(type, "model.layers.3." + module).role, role) << type << module;
    }
  }
}

TEST(ArchitectureTest, KnowsLoadedNames) {
  const Model model{.config = {{"model_type", "phimoe"}}};
  EXPECT_THAT(Architecture(model).LoadedNames("model.layers.12.block_sparse_moe.gate"),
              ElementsAre("layers.12.mlp.router"));
}

TEST(NamesTest, FusesSiblingsOnly) {
  EXPECT_EQ(FusedSetOf("a.0.k_proj"), "a.0.{q_proj,k_proj,v_proj}");
  for (const char* module : {"a.q_a_proj", "a.kv_a_proj_with_mqa"})
    EXPECT_EQ(FusedSetOf(module), "a.{q_a_proj,kv_a_proj_with_mqa}");
  EXPECT_NE(FusedSetOf("experts.0.up_proj"), FusedSetOf("experts.1.up_proj"));
  EXPECT_EQ(FusedSetOf("a.0.o_proj"), "");
}

}  // namespace
}  // namespace quantd
