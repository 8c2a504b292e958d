#include "client/checkpoint/steps/unquantized.h"

#include "base/status_macros.h"
#include "client/checkpoint/model/types.h"
#include "client/checkpoint/steps/cast_file.h"
#include "client/checkpoint/steps/experts.h"
#include "client/checkpoint/steps/modules.h"

namespace quantd {
namespace {

std::vector<Verdict> JudgeWide(const Model& model, const Architecture& architecture,
                               std::span<const std::string> unstacked) {
  std::vector<Verdict> verdicts;
  for (const View& view : ViewsOf(architecture, {}))
    verdicts.push_back(Verdict::Of({model, architecture}, view));
  if (!unstacked.empty()) {
    verdicts.back() = {Loader::kTransformers, Effect::kWrongWeights,
                       unstacked[0] + " cannot be stacked again, so it will not load them"};
  }
  return verdicts;
}

}  // namespace

absl::StatusOr<Plan> PlanWide(const Model& model, DType dtype) {
  if (model.IsAdapter()) {
    return Invalid(model.path.native(),
                   " is an adapter, and not a model; merge it into its base model first");
  }
  Plan plan{.is_folder = true, .config = model.config, .weights = true};
  // The output's files have the usual names.
  if (plan.config.is_object()) plan.config.erase(kWeightsKey);
  for (const auto& [name, left] : model.left_out)
    plan.warnings.push_back(absl::StrCat(name, " is not copied: ", left.why));
  if (!DeclaresQuantization(model)) {
    for (const auto& [name, tensor] : model.tensors) {
      if (IsCastFile(model) || tensor->dtype.starts_with("F8") ||
          name.ends_with(".weight_packed") || name.ends_with("_proj_blocks")) {
        return Invalid(model.path.native(),
                       " is quantized already, and has no config that says how");
      }
      plan.steps.push_back(Step::Copying(tensor));
    }
    return plan;
  }
  QD_ASSIGN_OR_RETURN(const Declared declared, ReadDeclared(model));
  QD_ASSIGN_OR_RETURN(plan.steps, RestoringSteps(model, declared, dtype));
  if (plan.config.is_null()) plan.config = Config::object();
  plan.config.erase(kQuantizationKey);
  if (Member(plan.config, "text_config").is_object())
    plan.config["text_config"].erase(kQuantizationKey);
  return plan;
}

absl::StatusOr<Plan> PlanUnquantized(const Model& model) {
  return DeclaresQuantization(model) ? PlanDequantize(model, std::nullopt)
                                     : PlanWide(model, DType::kBf16);
}

absl::StatusOr<Plan> PlanDequantize(const Model& model, std::optional<DType> dtype) {
  if (IsCastFile(model)) return PlanUncast(model, dtype);
  if (!model.is_folder)
    return Invalid(model.path.native(),
                   " is not a file that `quantctl cast` wrote; for a model, name its folder");
  QD_RETURN_IF_ERROR(ReadDeclared(model).status());
  const Config& source_type = Member(model.config, kSourceTypeKey);
  const std::optional<DType> had = TypeNamed(source_type.is_null() ? TypeName(model) : source_type);
  QD_ASSIGN_OR_RETURN(Plan plan, PlanWide(model, dtype.value_or(had.value_or(DType::kBf16))));
  if (!source_type.is_null()) {
    plan.config.erase(kSourceTypeKey);
    SetType(plan.config, source_type);
  }
  const Architecture architecture(model);
  plan.verdicts = JudgeWide(model, architecture, RestackExperts(architecture, plan));
  if (plan.verdicts.back().fails()) plan.warnings.push_back(plan.verdicts.back().AsText());
  QD_RETURN_IF_ERROR(plan.CheckNames());
  return plan;
}

}  // namespace quantd
