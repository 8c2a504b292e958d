#include "client/checkpoint/planner.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "client/checkpoint/architecture.h"
#include "client/checkpoint/cast_file.h"
#include "client/checkpoint/compressed_tensors.h"
#include "kernels/names.h"
#include "re2/re2.h"

namespace quantd {
namespace {

constexpr std::string_view kQuantizationKey = "quantization_config";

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

bool IsMatrixWeight(const TensorEntry& tensor) {
  return tensor.shape.size() == 2 && tensor.name.ends_with(".weight");
}

std::string_view ModuleOf(std::string_view tensor) { return tensor.substr(0, tensor.rfind('.')); }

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

absl::Status CheckNotQuantized(const Model& model) {
  const bool has_codes = std::ranges::any_of(model.tensors, [](const auto& entry) {
    return entry.second->dtype.starts_with("F8") || entry.first.ends_with(".weight_packed");
  });
  if (!has_codes && model.Setting(kQuantizationKey).is_null() && !IsCastFile(model))
    return absl::OkStatus();
  return Invalid(model.path.native(),
                 " is quantized already; run `quantctl dequantize` on it first");
}

// Loaders take every linear layer that is not listed to be quantized.
std::vector<std::string> IgnoreList(const Plan& plan) {
  // A tied head has no tensor of its own, and is a linear layer all the same.
  std::set<std::string> ignore = {"lm_head"};
  for (const Step& step : plan.steps) {
    if (step.cast || !IsMatrixWeight(step.outputs[kValues])) continue;
    const std::string_view module = ModuleOf(step.name);
    ignore.emplace(module);
    // Loaders move towers about, so their names on disk are not enough.
    if (const std::string_view tower = Architecture::Tower(module); !tower.empty())
      ignore.insert(absl::StrCat("re:(.*\\.)?", tower, "(\\.|$)"));
  }
  return {ignore.begin(), ignore.end()};
}

std::optional<DType> TypeInConfig(const Model& model) {
  const std::string name =
      Text(model.Setting(model.Setting("dtype").is_null() ? "torch_dtype" : "dtype"));
  if (name == "float16") return DType::kF16;
  return name == "float32" ? std::optional(DType::kF32) : std::nullopt;
}

}  // namespace

absl::StatusOr<Format> ParseCheckpointFormat(std::string_view name) {
  QD_ASSIGN_OR_RETURN(const Format format, ParseFormat(name));
  QD_RETURN_IF_ERROR(compressed_tensors::CheckFormat(format));
  return name == NvFp4::kName ? FormatOf<NvFp4>(Rule::kSearch) : format;
}

absl::StatusOr<Plan> PlanQuantize(const Model& model, Format format,
                                  const std::vector<std::string>& skip) {
  QD_RETURN_IF_ERROR(CheckNotQuantized(model));
  QD_ASSIGN_OR_RETURN(SkipList skip_list, SkipList::Parse(skip));
  const Architecture architecture(model);
  Plan plan{.is_folder = true, .config = model.config, .weights = true};

  std::set<std::string> kept_sets;
  for (const auto& [name, tensor] : model.tensors) {
    Step& step = plan.steps.emplace_back(
        Step::Copy(tensor, ReasonToKeep(*tensor.entry, format, architecture, skip_list)));
    if (IsMatrixWeight(*tensor.entry)) step.fused_set = Architecture::FusedSet(ModuleOf(name));
    if (!step.reason.empty() && !step.fused_set.empty()) kept_sets.insert(step.fused_set);
  }
  bool ragged = false;
  for (Step& step : plan.steps) {
    if (step.reason.empty() && kept_sets.contains(step.fused_set))
      step.reason = "fused with a layer that is kept";
    if (!step.reason.empty()) continue;
    std::string fused_set = std::move(step.fused_set);
    step = compressed_tensors::Quantize(step.inputs[kValues], format);
    step.fused_set = std::move(fused_set);
    ragged |= format->region_columns != kWhole &&
              step.inputs[kValues]->shape[1] % format->region_columns != 0;
  }
  if (std::ranges::none_of(plan.steps, [](const Step& step) { return step.cast.has_value(); })) {
    const auto largest = std::ranges::max_element(plan.steps, {}, [](const Step& step) {
      return std::pair(step.reason != "embedding", step.InputBytes());
    });
    return Invalid(model.path.native(), " has no weight that can be quantized",
                   largest == plan.steps.end()
                       ? ""
                       : absl::StrCat("; for one, ", largest->name, ": ", largest->reason));
  }
  QD_RETURN_IF_ERROR(plan.CheckNames());

  skip_list.WarnOfUnused(plan.warnings);
  if (model.config.is_null()) {
    plan.warnings.emplace_back(
        "the source has no config.json, so the output's holds only quantization_config");
  } else if (!architecture.known()) {
    plan.warnings.push_back(
        absl::StrCat("model_type \"", architecture.model_type(),
                     "\" is not one that quantd knows; check the plan with --dry-run"));
  }
  if (ragged)
    plan.warnings.emplace_back(
        "some layers' inputs do not split into whole groups, so the config leaves activations "
        "unquantized");
  plan.config[kQuantizationKey] =
      compressed_tensors::MakeConfig(format, IgnoreList(plan), /*activations=*/!ragged);
  return plan;
}

absl::StatusOr<Plan> PlanDequantize(const Model& model, std::optional<DType> dtype) {
  if (IsCastFile(model)) return PlanUncast(model, dtype);
  const Config& quantization = model.Setting(kQuantizationKey);
  if (quantization.is_null()) {
    return Invalid(model.path.native(),
                   model.is_folder
                       ? " has no quantization_config in a config.json"
                       : " is not a file that `quantctl cast` wrote; for a model, name its folder");
  }
  QD_ASSIGN_OR_RETURN(const Format format, About((model.path / kConfigName).native(),
                                                 compressed_tensors::ReadConfig(quantization)));
  Plan plan{.is_folder = true, .config = model.config, .weights = true};
  QD_ASSIGN_OR_RETURN(
      plan.steps, compressed_tensors::Dequantize(
                      model, format, dtype.value_or(TypeInConfig(model).value_or(DType::kBf16))));
  QD_RETURN_IF_ERROR(plan.CheckNames());
  plan.config.erase(kQuantizationKey);
  if (Member(plan.config, "text_config").is_object())
    plan.config["text_config"].erase(kQuantizationKey);
  return plan;
}

}  // namespace quantd
