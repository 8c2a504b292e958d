#include "client/checkpoint/choose/advisor.h"
#include "client/checkpoint/choose/choices.h"
#include "client/checkpoint/steps/unquantized.h"
#include "client/checkpoint/testing/test_model.h"

namespace quantd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class ChooseTest : public testing::Test {
 protected:
  absl::Status Choose(const TestModel& source, const std::string& spec) {
    QD_ASSIGN_OR_RETURN(const Model model, source.Open());
    QD_ASSIGN_OR_RETURN(
        const Target target,
        Target::Parse(SpecFrom<v1::QuantizeSpec>("source: 'in' destination: 'out' " + spec)));
    const Architecture architecture(model);
    QD_ASSIGN_OR_RETURN(Plan wide, PlanWide(model, DType::kBf16));
    QD_ASSIGN_OR_RETURN(const Survey survey,
                        Survey::Of(model, architecture, target, too_lossy_, std::move(wide.steps)));
    const Chooser chooser(model, architecture, survey.layers(), survey.facts());
    QD_RETURN_IF_ERROR(chooser.CheckSettings(target));
    QD_ASSIGN_OR_RETURN(
        const Draft draft,
        Advisor(chooser, target).Adapt(chooser.Choose(target, passing_), adaptations_));
    const Choices choices(survey, chooser, draft);
    for (const TensorChoice& choice : choices.tensors()) {
      const std::optional<Scheme> scheme = SchemeOf(choice.outcome);
      const std::optional<Reason> reason = ReasonOf(choice.outcome);
      outcomes_[choice.wide->name] =
          absl::StrCat(std::holds_alternative<ToPass>(choice.outcome) ? "pass " : "",
                       scheme ? scheme->name() : "", scheme && reason ? ": " : "",
                       reason ? TextOf(*reason) : "");
      scale_sets_[choice.wide->name] = choice.scale_set;
    }
    return absl::OkStatus();
  }

  static std::string NameOf(const std::string& module) {
    return "model.layers.0." + module + ".weight";
  }
  std::string Of(const std::string& module) const { return outcomes_.at(NameOf(module)); }
  std::vector<std::string> OfQkvo() const {
    return {Of("self_attn.q_proj"), Of("self_attn.k_proj"), Of("self_attn.v_proj"),
            Of("self_attn.o_proj")};
  }

  // Attention in FP8, by row.
  static TestModel PartlyQuantized(std::initializer_list<const char*> leaves) {
    TestModel model = TestModel::Llama();
    model.config()["quantization_config"] = Config::parse(R"({
      "quant_method": "compressed-tensors",
      "config_groups": {"g": {"targets": ["Linear"],
                              "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}}})");
    for (const char* leaf : leaves) {
      const std::string module = absl::StrCat("model.layers.0.self_attn.", leaf, "_proj");
      model.AddBytes(module + ".weight", "F8_E4M3", {128, 128}, 0x38)
          .Add(module + ".weight_scale", {128, 1});
    }
    return model;
  }

  const std::string fused_{TextOf(Reason::kFused)};
  std::set<std::string> too_lossy_;
  std::vector<Reason> passing_;
  std::vector<std::string> adaptations_;
  std::map<std::string, std::string> outcomes_, scale_sets_;
};

TEST_F(ChooseTest, LinearLayersAreCastAndTheRestIsLeftWithItsReason) {
  ASSERT_OK(Choose(TestModel::Llama(), "format: 'nvfp4'"));
  EXPECT_THAT(OfQkvo(), testing::Each("nvfp4"));
  EXPECT_EQ(Of("mlp.down_proj"), "nvfp4");
  EXPECT_EQ(Of("input_layernorm"), "norm, bias or other vector");
  EXPECT_EQ(outcomes_.at("model.embed_tokens.weight"), "embedding");
  EXPECT_EQ(outcomes_.at("lm_head.weight"), "output head");
  EXPECT_EQ(scale_sets_.at(NameOf("self_attn.k_proj")),
            "model.layers.0.self_attn.{q_proj,k_proj,v_proj}");
  EXPECT_EQ(scale_sets_.at(NameOf("self_attn.o_proj")), "");
  EXPECT_THAT(adaptations_, IsEmpty());
}

TEST_F(ChooseTest, OneMembersObstacleHoldsForItsSetAlone) {
  too_lossy_ = {NameOf("mlp.up_proj")};
  ASSERT_OK(Choose(TestModel::Llama(), "format: 'fp8-row' skip: 're:.*k_proj'"));
  EXPECT_THAT(OfQkvo(), ElementsAre(fused_, "named by --skip", fused_, "fp8-row"));
  EXPECT_EQ(Of("mlp.up_proj"), "below --min-sqnr");
  EXPECT_EQ(Of("mlp.gate_proj"), fused_);
  EXPECT_EQ(Of("mlp.down_proj"), "fp8-row");
}

TEST_F(ChooseTest, AShapeThatDoesNotSuitIsLeft) {
  ASSERT_OK(Choose(TestModel::Llama(1, 192), "format: 'int4'"));
  EXPECT_EQ(Of("mlp.down_proj"), "columns are not a multiple of 128");
  EXPECT_EQ(Of("mlp.up_proj"), "int4");
}

TEST_F(ChooseTest, TheLastSettingThatMatchesWins) {
  ASSERT_OK(Choose(TestModel::Llama(),
                   "recipe: 'nvfp4-mixed' settings: ['attention=mxfp8', 're:.*o_proj=keep']"));
  EXPECT_THAT(OfQkvo(), ElementsAre("mxfp8", "mxfp8", "mxfp8", "set to keep"));
  EXPECT_EQ(Of("mlp.gate_proj"), "nvfp4-w4a4");
}

TEST_F(ChooseTest, SettingsThatSplitASetOrMatchNothingAreRefused) {
  EXPECT_THAT(Choose(TestModel::Llama(), "format: 'nvfp4' settings: 're:.*q_proj=fp8-row'"),
              IsRefused("engines run them as one"));
  EXPECT_THAT(Choose(TestModel::Moe(2), "format: 'nvfp4' settings: 're:.*experts.1=fp8-row'"),
              IsRefused("engines run them as one"));
  EXPECT_THAT(Choose(TestModel::Llama(), "format: 'nvfp4' settings: 'atention=keep'"),
              IsRefused("--set atention matches no module"));
}

TEST_F(ChooseTest, EachExpertHasItsOwnScaleButInFp8Tensor) {
  ASSERT_OK(Choose(TestModel::Moe(2), "recipe: 'nvfp4-experts' loaders: 'vllm'"));
  EXPECT_EQ(Of("mlp.experts.1.down_proj"), "nvfp4-w4a4");
  EXPECT_EQ(Of("mlp.gate"), "router");
  EXPECT_EQ(Of("self_attn.o_proj"), "set to keep");
  EXPECT_EQ(scale_sets_.at(NameOf("mlp.experts.1.up_proj")),
            "model.layers.0.mlp.experts.1.{gate_proj,up_proj}");
  ASSERT_OK(Choose(TestModel::Moe(2), "format: 'fp8-tensor' loaders: 'vllm'"));
  EXPECT_EQ(scale_sets_.at(NameOf("mlp.experts.1.down_proj")), "model.layers.0.mlp.experts");
}

TEST_F(ChooseTest, WhatIsInItsSchemeAlreadyPassesThrough) {
  ASSERT_OK(Choose(PartlyQuantized({"q", "k", "v", "o"}), "recipe: 'nvfp4-mixed'"));
  EXPECT_THAT(OfQkvo(), testing::Each("pass fp8-row"));
  ASSERT_OK(Choose(PartlyQuantized({"q", "o"}), "format: 'fp8-row'"));
  EXPECT_THAT(OfQkvo(), ElementsAre("fp8-row", "fp8-row", "fp8-row", "pass fp8-row"));
}

TEST_F(ChooseTest, ASkippedSetStaysAsItIsStoredOnlyIfAllOfItCan) {
  passing_ = {Reason::kSkipped};
  const std::string spec = "format: 'nvfp4' skip: 're:.*k_proj'";
  ASSERT_OK(Choose(PartlyQuantized({"q", "k", "v", "o"}), spec));
  EXPECT_THAT(OfQkvo(), ElementsAre("pass fp8-row: " + fused_, "pass fp8-row: named by --skip",
                                    "pass fp8-row: " + fused_, "nvfp4"));
  ASSERT_OK(Choose(PartlyQuantized({"k", "v"}), spec));
  EXPECT_THAT(OfQkvo(), ElementsAre(fused_, "named by --skip", fused_, "nvfp4"));
}

TEST_F(ChooseTest, APromiseLeavesTheSetsThatALoaderWouldNotTake) {
  TestModel model = TestModel::Llama(1, 1024);
  model.config()["num_key_value_heads"] = 1;
  model.Add(NameOf("self_attn.k_proj"), {64, 128}).Add(NameOf("self_attn.v_proj"), {64, 128});
  ASSERT_OK(Choose(model, "format: 'fp8-block' dialect: 'fp8' loaders: 'vllm'"));
  const std::string for_loader(TextOf(Reason::kForLoader));
  EXPECT_THAT(OfQkvo(), ElementsAre(for_loader, for_loader, for_loader, "fp8-block"));
  EXPECT_THAT(adaptations_, ElementsAre(HasSubstr("for vllm")));
  ASSERT_OK(Choose(model, "format: 'fp8-block' loaders: 'vllm'"));
  EXPECT_THAT(OfQkvo(), ElementsAre("fp8-row", "fp8-row", "fp8-row", "fp8-block"));
}

TEST_F(ChooseTest, APromiseThatCannotBeKeptGivesTheWholeNearestCommand) {
  EXPECT_THAT(Choose(TestModel::Llama(),
                     "format: 'nvfp4' dialect: 'modelopt' loaders: 'transformers' calibrate: true "
                     "tokens: 64 overwrite: true"),
              IsRefused("the nearest that works is: quantctl quantize in out --format nvfp4 --for "
                        "transformers --calibrate --tokens 64 --overwrite"));
}

}  // namespace
}  // namespace quantd
