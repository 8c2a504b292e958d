#include "client/checkpoint/fit/fit.h"

#include <cmath>
#include <deque>

#include "client/checkpoint/quantize/planner.h"
#include "client/checkpoint/testing/test_model.h"

namespace quantd {
namespace {

using testing::AnyOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::SizeIs;
using testing::StartsWith;

class FitTest : public testing::Test {
 protected:
  void Use(TestModel source) {
    source.config()["tie_word_embeddings"] = false;
    model_ = &models_.emplace_back(source.Open().value());
    table_ = {};
    int number = 0;
    const Fit guess = FitTo("8bits", "loaders: 'vllm'").value();
    for (const Fit::OfLayer& layer : guess.layers) Weigh(layer.module, 1 + number++ * 7 % 10);
  }

  void Weigh(const std::string& module, double delicacy) {
    for (const Scheme& scheme : Candidates()) {
      table_.layers[module][std::string(scheme.format->name)] =
          delicacy * std::pow(4, -scheme.format->element_bits) *
          std::log2(scheme.format->region_columns);
    }
  }

  static Target TargetOf(const std::string& spec) {
    return Target::Parse(SpecFrom<v1::QuantizeSpec>(spec)).value();
  }

  absl::StatusOr<Fit> FitTo(const absl::AlphaNum& size, const std::string& more = "") {
    target_ = TargetOf(absl::StrCat("size: '", size, "' ", more));
    return FitToSize(*model_, target_, table_);
  }

  // Of the layers whose names have `part`.
  static std::set<std::string> SchemesOf(const Fit& fit, std::string_view part = "") {
    std::set<std::string> schemes;
    for (const Fit::OfLayer& layer : fit.layers) {
      if (layer.module.find(part) != std::string::npos) schemes.insert(layer.scheme);
    }
    return schemes;
  }

  std::deque<Model> models_;
  const Model* model_ = nullptr;
  ErrorTable table_;
  Target target_;
};

TEST_F(FitTest, ThePlanFitsAndMoreBytesNeverGiveMoreError) {
  for (const TestModel& source : {TestModel::Llama(2), TestModel::Moe(4)}) {
    Use(source);
    for (const char* audience : {"", "loaders: 'vllm'", "loaders: 'sglang'", "loaders: 'none'"}) {
      double before = INFINITY;
      for (const char* size : {"6.5bits", "6.6bits", "7bits", "8bits", "9bits", "12bits"}) {
        SCOPED_TRACE(absl::StrCat(audience, " ", size));
        ASSERT_OK_AND_ASSIGN(const Fit fit, FitTo(size, audience));
        target_.chosen = fit.chosen;
        ASSERT_OK_AND_ASSIGN(const Plan plan, PlanQuantize(*model_, target_, {}));
        EXPECT_EQ(plan.FileBytes(), fit.bytes);
        EXPECT_LE(fit.bytes, fit.limit);
        const double error = fit.chosen->forecast_kl.value_or(NAN);
        EXPECT_LE(error, std::exchange(before, error));
      }
    }
  }
}

TEST_F(FitTest, NeverLosesToOneSchemeThroughout) {
  Use(TestModel::Llama(2));
  for (const Scheme& scheme : Candidates()) {
    const Target plain = TargetOf(absl::StrCat("loaders: 'vllm' format: '", scheme.name(), "'"));
    ASSERT_OK_AND_ASSIGN(const Plan plan, PlanQuantize(*model_, plain, {}));
    double error = 0;
    for (const auto& [module, errors] : table_.layers)
      error += module.ends_with("_proj") ? errors.find(scheme.format->name)->second : 0;
    ASSERT_OK_AND_ASSIGN(const Fit fit, FitTo(plan.FileBytes(), "loaders: 'vllm'"));
    EXPECT_LE(fit.chosen->forecast_kl, error * (1 + 1e-9)) << scheme.name();
  }
}

TEST_F(FitTest, ADelicateLayerGetsTheBitsWithItsFusedSet) {
  Use(TestModel::Llama(2));
  Weigh("model.layers.1.self_attn.k_proj", 1e4);
  ASSERT_OK_AND_ASSIGN(const Fit fit, FitTo("5.5bits"));
  const std::set<std::string> schemes = SchemesOf(fit, "1.self_attn.k_proj");
  EXPECT_THAT(schemes, Each(StartsWith("int8")));
  EXPECT_EQ(SchemesOf(fit, "1.self_attn.q_proj"), schemes);
  EXPECT_THAT(SchemesOf(fit, "mlp"), Each(testing::Not(StartsWith("int8"))));
}

TEST_F(FitTest, TheSmallestThatARefusalNamesCanBeMet) {
  Use(TestModel::Llama());
  ASSERT_OK_AND_ASSIGN(const Fit fit, FitTo("8bits"));
  const int64_t smallest = fit.curve.at(0).bytes;
  EXPECT_THAT(FitTo(smallest - 1).status().message(),
              HasSubstr(absl::StrCat("the smallest that can is ", smallest, " bytes")));
  EXPECT_THAT(FitTo(smallest - 1).status().message(), HasSubstr("with --for vllm it is"));
  ASSERT_OK_AND_ASSIGN(const Fit least, FitTo(smallest));
  EXPECT_EQ(least.bytes, smallest);
  EXPECT_THAT(FitTo("1GB").status().message(), HasSubstr("unquantized"));
}

TEST_F(FitTest, ChoosesOnlyWhatTheLoadersTake) {
  Use(TestModel::Llama(2));
  ASSERT_OK_AND_ASSIGN(Fit fit, FitTo("6bits", "loaders: 'sglang'"));
  EXPECT_THAT(SchemesOf(fit), Each(AnyOf(StartsWith("int4"), StartsWith("int8"), "nvfp4", "keep")));
  EXPECT_THAT(SchemesOf(fit, "embed_tokens"), ElementsAre("keep"));
  ASSERT_OK_AND_ASSIGN(fit, FitTo("4.5bits", "loaders: 'vllm'"));
  EXPECT_THAT(SchemesOf(fit, "embed_tokens"),
              ElementsAre(AnyOf(StartsWith("int4"), StartsWith("int8"))));
  // Each of two ranks has 64 of o_proj's columns.
  ASSERT_OK_AND_ASSIGN(fit, FitTo("4bits", "loaders: 'vllm' tp: 2"));
  EXPECT_THAT(SchemesOf(fit, "o_proj"), Each(AnyOf(HasSubstr("-"), "nvfp4")));
}

TEST_F(FitTest, TransformersGetsOneSchemeForAllExperts) {
  Use(TestModel::Moe(4));
  Weigh("model.layers.0.mlp.experts.2.down_proj", 1e3);
  ASSERT_OK_AND_ASSIGN(const Fit fit, FitTo("7bits", "loaders: 'transformers'"));
  EXPECT_THAT(SchemesOf(fit, "experts"), SizeIs(1));
  EXPECT_GT(SchemesOf(fit).size(), 1);
}

TEST_F(FitTest, ObeysSetAndSkip) {
  Use(TestModel::Llama(2));
  ASSERT_OK_AND_ASSIGN(const Fit fit,
                       FitTo("10bits", "settings: 'attention=fp8-row' skip: 'model.layers.1.mlp'"));
  EXPECT_EQ(SchemesOf(fit, "self_attn"), std::set<std::string>{"fp8-row"});
  EXPECT_THAT(SchemesOf(fit, "1.mlp"), testing::IsEmpty());
  EXPECT_LE(fit.bytes, fit.limit);
}

}  // namespace
}  // namespace quantd
