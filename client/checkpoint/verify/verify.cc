#include "client/checkpoint/verify/verify.h"

#include <algorithm>
#include <map>

#include "base/status_macros.h"
#include "base/thread_pool.h"
#include "client/checkpoint/calibration/ranges.h"
#include "client/checkpoint/choose/advisor.h"
#include "client/checkpoint/choose/layers.h"
#include "client/checkpoint/loaders/kv_cache.h"
#include "client/checkpoint/model/names.h"
#include "client/checkpoint/model/types.h"
#include "client/checkpoint/steps/modules.h"
#include "client/checkpoint/steps/scan.h"
#include "client/checkpoint/verify/originals.h"

namespace quantd {
namespace {

constexpr std::string_view kUnsound = " is missing, or is not one finite, positive number";

// A checkpoint's steps, and the layers that they belong to.
class Inspection {
 public:
  Inspection(const Model& model, const Declared& declared, const std::vector<Step>& steps)
      : model_(model), architecture_(model), declared_(declared), steps_(steps) {
    LayerList list(architecture_);
    for (const Step& step : steps) {
      const TensorEntry& tensor = step.wide_output().tensor;
      const Cast* cast = step.cast();
      const std::optional<size_t> layer = layer_of_.emplace_back(list.Add(
          tensor, InfoOf(architecture_, tensor),
          cast == nullptr ? std::nullopt
                          : std::optional(declared.scheme_of(std::string(ModuleOf(step.name))))));
      if (layer && cast != nullptr) list[*layer].global_scale = cast->options.global_scale;
    }
    layers_ = std::move(list).Finish();
  }

  // Engines take one global scale for a fused set, and do not rescale the other members. Sets that
  // only some engine has are for its verdict.
  void CheckFusedSets(std::vector<std::string>& faults) const {
    const std::vector<std::string> sets = FusedSets(layers_, {});
    std::map<std::string, const Step*> first_of_set;
    for (size_t i = 0; i < steps_.size(); ++i) {
      const Step& step = steps_[i];
      const std::optional<size_t>& layer = layer_of_[i];
      if (!layer) continue;
      const std::string set =
          layers_[*layer].routed ? FusedSetOf(ModuleOf(step.name)) : sets[*layer];
      if (set.empty()) continue;
      const Step& first = *first_of_set.try_emplace(set, &step).first->second;
      const Cast *one = first.cast(), *other = step.cast();
      std::string_view fault;
      if ((one == nullptr) != (other == nullptr)) {
        fault = "only one is quantized";
      } else if (one != nullptr && one->kernel.format != other->kernel.format) {
        fault = "their formats differ";
      } else if (one != nullptr && one->options.global_scale != other->options.global_scale) {
        fault = "their global scales differ";
      } else if (one != nullptr && first.quantized_input()->input_scale &&
                 step.quantized_input()->input_scale &&
                 first.quantized_input()->input_scale != step.quantized_input()->input_scale) {
        fault = "their input scales differ";
      }
      if (!fault.empty())
        faults.push_back(absl::StrCat(first.name, " and ", step.name, " are fused, and ", fault));
    }
  }

  void CheckLists(std::vector<std::string>& faults) const {
    for (size_t i = 0; i < steps_.size(); ++i) {
      const Step& step = steps_[i];
      const std::optional<size_t>& layer = layer_of_[i];
      const std::string module(ModuleOf(step.name));
      if (step.cast() != nullptr) {
        if (!declared_.Selects(module))
          faults.push_back(module + " is quantized, and the config says that it is not");
      } else if (layer && IsMatrixWeight(step.wide_output().tensor) &&
                 // The layers that are usually kept need not be linear ones, and so not be listed.
                 layers_[*layer].info.kind == Kind::kLinear && declared_.Selects(module)) {
        faults.push_back(module + " is not quantized, and the config says that it is");
      }
    }
  }

  // Engines leave a missing one uninitialized, or take it for one.
  void CheckStoredScales(Findings& findings) const {
    std::map<std::pair<size_t, bool>, float> of_experts;
    bool uneven = false;
    for (size_t i = 0; i < steps_.size(); ++i) {
      const QuantizedInput* input = steps_[i].quantized_input();
      const std::string module(ModuleOf(steps_[i].name));
      if (input == nullptr || declared_.scheme_of(module).inputs != Inputs::kStatic) continue;
      if (!input->input_scale) {
        findings.faults.push_back(
            absl::StrCat(module, declared_.StorageOf(module).input_scale, kUnsound));
      } else if (layer_of_[i] && layers_[*layer_of_[i]].routed && !uneven) {
        const std::pair key(*layer_of_[i], IsDownProjection(LeafOf(module)));
        uneven =
            of_experts.try_emplace(key, *input->input_scale).first->second != *input->input_scale;
        if (uneven)
          findings.weights.warnings.push_back(
              absl::StrCat("the experts of ", ExpertsOf(module),
                           " have unequal input scales, and FlashInfer uses one for all"));
      }
    }
    if (!declared_.kv_cache) return;
    for (const std::string& module : CachingModules(model_, layers_)) {
      for (const std::string_view ending : declared_.dialect->kv_scales) {
        const std::optional<float> scale = ReadScalar(model_, absl::StrCat(module, ending));
        const std::string owners = absl::StrCat(CacheOwner(model_, module), ending);
        if (!scale) {
          findings.faults.push_back(absl::StrCat(module, ending, kUnsound));
        } else if (scale != ReadScalar(model_, owners)) {
          findings.faults.push_back(
              absl::StrCat(module, ending, " is not ", owners, ", whose cache that layer reads"));
        }
      }
    }
  }

  std::vector<Verdict> Verdicts(const Audience& audience) const {
    std::vector<LayerFacts> facts;
    std::vector<Layer> afresh = layers_;
    for (Layer& layer : afresh) {
      facts.push_back({ObstacleOf(layer.info.kind)});
      layer.odd_parts.clear();
    }
    const Chooser chooser(model_, architecture_, std::move(afresh), facts);
    const Target target = TargetToMakeIt().For(audience.With({}));
    const Subject subject{model_,         architecture_, layers_, &declared_, DefaultType(model_),
                          audience.ranks, audience.gpus};
    std::vector<Verdict> verdicts;
    for (const View& view : chooser.views()) {
      Verdict& verdict = verdicts.emplace_back(Verdict::Of(subject, view));
      if (verdict.fails()) verdict.instead = Advisor(chooser, target).Instead({view.loader});
    }
    return verdicts;
  }

 private:
  // As near as one format comes.
  Target TargetToMakeIt() const {
    v1::QuantizeSpec spec;
    spec.set_source("ORIGINAL");
    spec.set_destination("DST");
    spec.set_format(declared_.scheme_of("").name());
    if (absl::StatusOr<Target> own = Target::Parse(spec, *declared_.dialect); own.ok()) return *own;
    spec.set_format(Fp8Row::kName);
    return Target::Parse(spec).value();
  }

  const Model& model_;
  const Architecture architecture_;
  const Declared& declared_;
  const std::vector<Step>& steps_;
  std::vector<std::optional<size_t>> layer_of_;
  std::vector<Layer> layers_;
};

absl::Status ScanAll(const std::vector<Step>& steps, const std::function<absl::Status()>& go_on,
                     std::vector<std::string>& faults) {
  std::vector<std::string> found(steps.size());
  QD_RETURN_IF_ERROR(ThreadPool(std::min(AvailableCores(), 16))
                         .ForUntilError(std::ssize(steps), [&](int64_t i) -> absl::Status {
                           const QuantizedInput* input = steps[i].quantized_input();
                           if (input == nullptr) return absl::OkStatus();
                           QD_RETURN_IF_ERROR(go_on());
                           QD_ASSIGN_OR_RETURN(const Scan scan, Scan::Of(*input));
                           found[i] = scan.Fault(*input);
                           return absl::OkStatus();
                         }));
  std::ranges::remove_copy(found, std::back_inserter(faults), "");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Verdict>> VerdictsOf(const Model& model, const Audience& audience) {
  QD_ASSIGN_OR_RETURN(const Declared declared, ReadDeclared(model));
  QD_ASSIGN_OR_RETURN(const std::vector<Step> steps, RestoringSteps(model, declared, DType::kBf16));
  return Inspection(model, declared, steps).Verdicts(audience);
}

absl::StatusOr<Findings> Verify(const Model& model, const Model* originals,
                                const Audience& audience,
                                const std::function<absl::Status()>& go_on) {
  QD_ASSIGN_OR_RETURN(const Declared declared, ReadDeclared(model));
  QD_ASSIGN_OR_RETURN(const std::vector<Step> steps, RestoringSteps(model, declared, DType::kBf16));
  Findings findings;
  for (const std::string& name : model.misfiled)
    findings.faults.push_back("the index does not give the file that holds " + name);
  if (const std::string named = Text(Member(model.config, kWeightsKey));
      !named.empty() && !model.directory->Has(named))
    findings.faults.push_back(
        absl::StrCat("the config's ", kWeightsKey, " names ", named, ", which is not there"));
  const Inspection inspection(model, declared, steps);
  inspection.CheckFusedSets(findings.faults);
  inspection.CheckLists(findings.faults);
  inspection.CheckStoredScales(findings);
  QD_RETURN_IF_ERROR(ScanAll(steps, go_on, findings.faults));
  findings.weights.verdicts = inspection.Verdicts(audience);
  if (originals != nullptr) {
    QD_ASSIGN_OR_RETURN(findings.weights.steps,
                        MatchOriginals(steps, *originals, go_on, findings.faults));
  } else {
    std::ranges::copy_if(steps, std::back_inserter(findings.weights.steps),
                         [](const Step& step) { return step.cast() != nullptr; });
  }
  return findings;
}

}  // namespace quantd
