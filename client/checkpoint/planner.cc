#include "client/checkpoint/planner.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "client/checkpoint/architecture.h"
#include "client/checkpoint/cast_file.h"
#include "client/checkpoint/modules.h"
#include "client/checkpoint/selection.h"
#include "kernels/names.h"
#include "re2/re2.h"

namespace quantd {
namespace {

// The user's --skip patterns, and which of them have matched.
class SkipList {
 public:
  static absl::StatusOr<SkipList> Parse(const std::vector<std::string>& patterns) {
    SkipList list;
    for (const std::string& text : patterns) {
      const std::string regex =
          text.starts_with("re:")
              ? text.substr(3)
              : RE2::QuoteMeta(absl::StripSuffix(text, ".weight")) + R"((\.|$))";
      const Pattern& pattern =
          list.patterns_.emplace_back(text, std::make_unique<RE2>(regex, RE2::Quiet));
      if (!pattern.regex->ok()) return Invalid("--skip ", text, ": ", pattern.regex->error());
    }
    return list;
  }

  bool Covers(std::string_view module) {
    bool covered = false;
    for (Pattern& pattern : patterns_) {
      if (std::string_view rest = module; RE2::Consume(&rest, *pattern.regex))
        covered = pattern.used = true;
    }
    return covered;
  }

  void WarnOfUnused(std::vector<std::string>& warnings) const {
    for (const Pattern& pattern : patterns_) {
      if (!pattern.used)
        warnings.push_back(absl::StrCat("--skip ", pattern.text, " matches no module"));
    }
  }

 private:
  struct Pattern {
    std::string text;
    std::unique_ptr<RE2> regex;
    bool used = false;
  };
  std::vector<Pattern> patterns_;
};

std::string ReasonToKeep(const TensorEntry& tensor, Format format, const Architecture& architecture,
                         SkipList& skip) {
  const std::string_view module = ModuleOf(tensor.name);
  const bool skipped = skip.Covers(module);
  if (tensor.shape.size() < 2) return "norm, bias or other vector";
  if (!WideType(tensor.dtype)) return "not BF16, F16 or F32";
  if (tensor.shape.size() == 3 && tensor.name.find("expert") != std::string::npos)
    return "experts stacked in one 3-D tensor";
  if (!IsMatrixWeight(tensor) || tensor.bytes == 0) return "not a linear layer's weight";
  if (const std::string_view reason = architecture.ReasonToKeep(module, tensor.shape);
      !reason.empty())
    return std::string(reason);
  if (skipped) return "named by --skip";
  if (!format->ragged && tensor.shape[1] % format->region_columns != 0)
    return absl::StrCat("columns are not a multiple of ", format->region_columns);
  return "";
}

// A plan that writes the model unquantized.
absl::StatusOr<Plan> PlanWide(const Model& model, DType dtype) {
  Plan plan{.is_folder = true, .config = model.config, .weights = true};
  for (const auto& file : model.other_weights)
    plan.warnings.push_back(file.native() + " holds other weights, which are not copied");
  if (!DeclaresQuantization(model)) {
    for (const auto& [name, tensor] : model.tensors) {
      if (IsCastFile(model) || tensor->dtype.starts_with("F8") ||
          name.ends_with(".weight_packed")) {
        return Invalid(model.path.native(),
                       " is quantized already, and has no config that says how");
      }
      plan.steps.push_back(Step::Copy(tensor, ""));
    }
    return plan;
  }
  QD_ASSIGN_OR_RETURN(const Declared declared, ReadDeclared(model));
  QD_ASSIGN_OR_RETURN(plan.steps, RestoringSteps(model, declared.storage, dtype));
  if (plan.config.is_null()) plan.config = Config::object();
  plan.config.erase(kQuantizationKey);
  if (Member(plan.config, "text_config").is_object())
    plan.config["text_config"].erase(kQuantizationKey);
  return plan;
}

void WarnOfLoaders(Plan& plan, const Target& target) {
  const bool experts = std::ranges::any_of(plan.steps, [](const Step& step) {
    return step.Quantizes() && step.name.find(".experts.") != std::string::npos;
  });
  if (experts && target.dialect == &kCompressedTensors && target.storage.format->has_global_scale) {
    plan.warnings.emplace_back(
        "transformers ignores the global scales of nvfp4 experts, and loads WRONG weights without "
        "an error (huggingface/transformers#48371); for transformers use mxfp4 or fp8-row");
  }
}

std::optional<DType> TypeInConfig(const Model& model) {
  const std::string name =
      Text(model.Setting(model.Setting("dtype").is_null() ? "torch_dtype" : "dtype"));
  if (name == "float16") return DType::kF16;
  return name == "float32" ? std::optional(DType::kF32) : std::nullopt;
}

}  // namespace

absl::StatusOr<Target> Target::Parse(std::string_view format, std::string_view dialect) {
  Target target{};
  QD_ASSIGN_OR_RETURN(const Format parsed, ParseFormat(format));
  QD_ASSIGN_OR_RETURN(target.dialect, FindDialect(dialect));
  QD_ASSIGN_OR_RETURN(
      target.storage,
      target.dialect->store(format == NvFp4::kName ? FormatOf<NvFp4>(Rule::kSearch) : parsed));
  return target;
}

absl::StatusOr<Plan> PlanQuantize(const Model& model, const Target& target,
                                  const std::vector<std::string>& skip,
                                  const std::set<std::string>& too_lossy) {
  const Format format = target.storage.format;
  const Architecture architecture(model);
  QD_ASSIGN_OR_RETURN(SkipList skip_list, SkipList::Parse(skip));
  QD_ASSIGN_OR_RETURN(Plan plan, PlanWide(model, DType::kBf16));

  std::set<std::string> kept_sets;
  for (Step& step : plan.steps) {
    step.reason = too_lossy.contains(step.name)
                      ? "below --min-sqnr"
                      : ReasonToKeep(step.outputs[kValues], format, architecture, skip_list);
    if (IsMatrixWeight(step.outputs[kValues]))
      step.fused_set = Architecture::FusedSet(ModuleOf(step.name));
    if (!step.reason.empty() && !step.fused_set.empty()) kept_sets.insert(step.fused_set);
  }
  for (Step& step : plan.steps) {
    if (step.reason.empty() && kept_sets.contains(step.fused_set))
      step.reason = "fused with a layer that is kept";
    if (step.reason.empty()) step = QuantizeStep(step, target.storage);
  }
  if (std::ranges::none_of(plan.steps, &Step::Quantizes)) {
    const auto largest = std::ranges::max_element(plan.steps, {}, [](const Step& step) {
      return std::pair(step.reason != "embedding" && step.reason != "output head",
                       step.InputBytes());
    });
    return Invalid(model.path.native(), " has no weight that can be quantized",
                   largest == plan.steps.end()
                       ? ""
                       : absl::StrCat("; for one, ", largest->name, ": ", largest->reason));
  }
  QD_RETURN_IF_ERROR(plan.CheckNames());

  const Selection selection = SelectionOf(plan.steps);
  WarnOfLoaders(plan, target);
  skip_list.WarnOfUnused(plan.warnings);
  if (model.config.is_null()) {
    plan.warnings.emplace_back(
        "the source has no config.json, so the output's holds only quantization_config");
  } else if (!architecture.known()) {
    plan.warnings.push_back(
        absl::StrCat("model_type \"", architecture.model_type(),
                     "\" is not one that quantd knows; check the plan with --dry-run"));
  }
  if (!selection.whole_groups) {
    plan.warnings.push_back(
        absl::StrCat("some layers' inputs do not split into whole groups, so ",
                     target.dialect == &kCompressedTensors
                         ? "the config leaves activations unquantized"
                         : "loaders of this dialect may refuse or misread them"));
  }
  plan.config[kQuantizationKey] = target.dialect->describe(format, selection, plan.other_configs);
  return plan;
}

absl::StatusOr<Plan> PlanDequantize(const Model& model, std::optional<DType> dtype) {
  if (IsCastFile(model)) return PlanUncast(model, dtype);
  if (!model.is_folder)
    return Invalid(model.path.native(),
                   " is not a file that `quantctl cast` wrote; for a model, name its folder");
  QD_RETURN_IF_ERROR(ReadDeclared(model).status());
  QD_ASSIGN_OR_RETURN(Plan plan,
                      PlanWide(model, dtype.value_or(TypeInConfig(model).value_or(DType::kBf16))));
  QD_RETURN_IF_ERROR(plan.CheckNames());
  return plan;
}

}  // namespace quantd
