#include "client/checkpoint/quantize/planner.h"

#include <cstring>

#include "absl/log/check.h"
#include "absl/strings/str_join.h"
#include "client/checkpoint/steps/fingerprint.h"
#include "client/checkpoint/testing/test_model.h"

namespace quantd {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class PlannerTest : public testing::Test {
 protected:
  absl::StatusOr<Plan> Make(const TestModel& source, const std::string& spec,
                            const Evidence& evidence = {}) {
    QD_ASSIGN_OR_RETURN(models_.emplace_back(), source.Open());
    QD_ASSIGN_OR_RETURN(const Target target, Target::Parse(SpecFrom<v1::QuantizeSpec>(spec)));
    return PlanQuantize(models_.back(), target, evidence);
  }

  static const Step& StepOf(const Plan& plan, const std::string& module) {
    const auto step =
        std::ranges::find(plan.steps, "model.layers.0." + module + ".weight", &Step::name);
    CHECK(step != plan.steps.end()) << module;
    return *step;
  }

  static std::vector<std::string> Written(const Step& step) {
    std::vector<std::string> tensors;
    for (const TensorEntry& entry : step.Written())
      tensors.push_back(absl::StrCat(entry.name.substr(entry.name.rfind('.') + 1), " ", entry.dtype,
                                     " ", ShapeText(entry.shape)));
    return tensors;
  }

  // A plan points into its model.
  std::deque<Model> models_;
};

TEST_F(PlannerTest, EachDialectHasItsOwnTensors) {
  ASSERT_OK_AND_ASSIGN(Plan plan, Make(TestModel::Llama(), "format: 'nvfp4'"));
  EXPECT_THAT(Written(StepOf(plan, "mlp.down_proj")),
              ElementsAre("weight_packed U8 [128,128]", "weight_scale F8_E4M3 [128,16]",
                          "weight_global_scale F32 [1]"));
  EXPECT_THAT(Written(StepOf(plan, "input_layernorm")), ElementsAre("weight BF16 [128]"));
  EXPECT_EQ(plan.config["quantization_config"]["quant_method"], "compressed-tensors");
  ASSERT_OK_AND_ASSIGN(
      plan, Make(TestModel::Llama(), "format: 'fp8-block' dialect: 'fp8' loaders: 'vllm'"));
  EXPECT_THAT(Written(StepOf(plan, "mlp.down_proj")),
              ElementsAre("weight F8_E4M3 [128,256]", "weight_scale_inv F32 [1,2]"));
  ASSERT_OK_AND_ASSIGN(plan, Make(TestModel::Llama(), "format: 'nvfp4' dialect: 'modelopt'"));
  EXPECT_TRUE(plan.other_configs.contains("hf_quant_config.json"));
}

TEST_F(PlannerTest, AnInputAfterANormHasTheNormsBound) {
  ASSERT_OK_AND_ASSIGN(const Plan plan, Make(TestModel::Llama(), "format: 'nvfp4-w4a4'"));
  const Constant& constant = StepOf(plan, "self_attn.q_proj").constants.at(0);
  float scale = 0;
  std::memcpy(&scale, constant.bytes.data(), sizeof(scale));
  EXPECT_EQ(constant.tensor.name, "model.layers.0.self_attn.q_proj.input_global_scale");
  EXPECT_FLOAT_EQ(scale, 2688 / (std::sqrt(128.0F) * 0.5F));
}

TEST_F(PlannerTest, APlanFromHeadersHasTheSameTensors) {
  const std::string spec = "recipe: 'nvfp4-mixed' kv_cache: 'fp8'";
  ASSERT_OK_AND_ASSIGN(const Plan whole, Make(TestModel::Llama(), spec));
  ASSERT_OK_AND_ASSIGN(const Plan outline, Make(TestModel::Llama(), spec, {.headers_only = true}));
  ASSERT_EQ(outline.steps.size(), 11);
  for (size_t i = 0; i < outline.steps.size(); ++i)
    EXPECT_EQ(Written(outline.steps[i]), Written(whole.steps.at(i)));
  EXPECT_EQ(outline.config, whole.config);
}

TEST_F(PlannerTest, NoFileEndsBetweenFusedNeighbours) {
  ASSERT_OK_AND_ASSIGN(Plan plan, Make(TestModel::Llama(), "format: 'nvfp4'"));
  plan.max_file_bytes = 1;
  std::vector<std::string> shared;
  for (const std::span<const Step> file : plan.Files()) {
    if (file.size() > 1) shared.push_back(absl::StrCat(file.size(), " of ", file[0].fused_set()));
  }
  EXPECT_THAT(shared, ElementsAre("2 of model.layers.0.mlp.{gate_proj,up_proj}",
                                  "2 of model.layers.0.self_attn.{q_proj,k_proj,v_proj}"));
}

TEST_F(PlannerTest, FingerprintsDifferJustWhereTheBytesWill) {
  const auto fingerprints = [&](const TestModel& model, const std::string& spec) {
    Plan plan = Make(model, spec).value();
    plan.max_file_bytes = 1;
    return Fingerprints(plan).files;
  };
  const std::vector<std::string> usual = fingerprints(TestModel::Llama(), "format: 'mxfp4'");
  EXPECT_EQ(fingerprints(TestModel::Llama(), "format: 'mxfp4' overwrite: true"), usual);
  const auto differing = [&](const std::vector<std::string>& others) {
    return std::ranges::count_if(
        others, [&](const std::string& one) { return std::ranges::count(usual, one) == 0; });
  };
  EXPECT_EQ(differing(fingerprints(TestModel::Llama(), "format: 'mxfp4' skip: 're:.*o_proj'")), 1);
  EXPECT_EQ(differing(fingerprints(TestModel::Llama().Add("lm_head.weight", {64, 128}, 9),
                                   "format: 'mxfp4'")),
            std::ssize(usual));
}

TEST_F(PlannerTest, AJobWithNothingToCastIsRefused) {
  EXPECT_THAT(Make(TestModel::Llama(), "recipe: 'nvfp4-experts'"),
              IsRefused("has no routed experts"));
  EXPECT_THAT(Make(TestModel::Llama(), "format: 'nvfp4' skip: 'model'"),
              IsRefused("named by --skip"));
}

TEST_F(PlannerTest, TheConfigNamesNoFileOfTheSources) {
  TestModel model = TestModel::Llama();
  model.config()["transformers_weights"] = "model.safetensors";
  ASSERT_OK_AND_ASSIGN(const Plan plan, Make(model.AddFile(".env", "KEY=1"), "format: 'mxfp8'"));
  EXPECT_FALSE(plan.config.contains("transformers_weights"));
  EXPECT_THAT(plan.warnings, Contains(HasSubstr(".env is not copied")));
}

TEST_F(PlannerTest, TheCardHasTheFlagsAndNoPath) {
  const TestModel model =
      TestModel::Llama().AddFile("README.md", "---\na: &x [1]\nb: *x\n---\nText\n");
  ASSERT_OK_AND_ASSIGN(const Plan plan,
                       Make(model,
                            "source: '/home/a' destination: '/home/b' report: '/home/c' "
                            "format: 'mxfp8' skip: 're:.*o_proj' shard: '0/2'"));
  EXPECT_THAT(plan.model_card,
              HasSubstr("with `--format mxfp8 --skip 're:.*o_proj'` and no calibration"));
  EXPECT_THAT(plan.model_card, HasSubstr("b:\n  - 1\n"));
  EXPECT_THAT(plan.model_card, Not(HasSubstr("/home")));
}

TEST_F(PlannerTest, ACardThatItsAliasesWouldBlowUpIsRefused) {
  std::string nested = "a0: &a0 [x]\n";
  for (int i = 1; i < 30; ++i)
    absl::StrAppend(&nested, "a", i, ": &a", i, " [*a", i - 1, ", *a", i - 1, "]\n");
  const std::string wide =
      absl::StrCat("a: &a ", std::string(100'000, 'x'), "\nb: [",
                   absl::StrJoin(std::vector<std::string>(1000, "*a"), ","), "]\n");
  for (const std::string& metadata :
       {std::string("widget: &w [*w]\n"), std::string("tags: &t {*t : 1}\n"), nested, wide}) {
    EXPECT_THAT(Make(TestModel::Llama().AddFile("README.md", "---\n" + metadata + "---\n"),
                     "format: 'mxfp8'"),
                IsRefused("README.md: with its aliases written out"));
  }
}

}  // namespace
}  // namespace quantd
