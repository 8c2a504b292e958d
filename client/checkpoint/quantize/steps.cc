#include "client/checkpoint/quantize/steps.h"

#include <algorithm>
#include <map>

#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "client/checkpoint/model/names.h"
#include "client/checkpoint/steps/modules.h"
#include "client/checkpoint/calibration/ranges.h"
#include "client/checkpoint/calibration/statistics.h"

namespace quantd {
namespace {

// Weights that share a tensor-wide scale, or one that stands alone.
struct Set {
  std::vector<const Choice*> members;

  // Whether the source's codes can be kept.
  bool Passes() const {
    const Format format = members[0]->layer->scheme->format;
    const QuantizedInput* first = members[0]->wide->quantized_input();
    return std::ranges::all_of(members, [&](const Choice* member) {
      const QuantizedInput* input = member->wide->quantized_input();
      if (input == nullptr) return false;
      const Format stored = input->cast.kernel.format;
      return stored.index == first->cast.kernel.format.index &&
             input->cast.options.global_scale == first->cast.options.global_scale &&
             (stored.index == format.index || (stored.is<MxFp4>() && format.is<NvFp4>()));
    });
  }

  // The source's input scale, if it holds for the output.
  std::optional<float> InputScale(const Storage& storage) const {
    const QuantizedInput* first = members[0]->wide->quantized_input();
    const bool alike = std::ranges::all_of(members, [&](const Choice* member) {
      const QuantizedInput* input = member->wide->quantized_input();
      return input != nullptr && input->input_scale && input->input_scale == first->input_scale &&
             input->cast.kernel.format.index == storage.format.index;
    });
    if (!alike) return std::nullopt;
    return first->cast.options.global_scale_divides == storage.global_scale_divides
               ? *first->input_scale
               : 1 / *first->input_scale;
  }
};

class Outputs {
 public:
  Outputs(const Model& model, const Architecture& architecture, const Draft& draft,
          std::span<const Choice> choices, const Statistics* statistics)
      : model_(model),
        dialect_(*draft.target.dialect),
        statistics_(statistics),
        ranges_(model, architecture, choices, statistics) {
    for (const Choice& choice : choices) {
      if (choice.quantized) sets_[KeyOf(choice)].members.push_back(&choice);
    }
    if (draft.target.kv_cache()) {
      for (std::string& module : CachingModules(model, draft.layers))
        caching_.insert(std::move(module));
    }
  }

  absl::StatusOr<Step> For(const Choice& choice) {
    QD_ASSIGN_OR_RETURN(Step step, choice.quantized ? Quantized(choice) : *choice.wide);
    if (choice.reason != Reason::kNone) step.reason = choice.reason;
    // The first of an attention's weights brings its KV scales.
    const std::string parent(ModuleOf(ModuleOf(step.name)));
    if (caching_.erase(parent) > 0) AddKvScales(parent, step);
    return step;
  }

  // The dense weights that were cast with no statistics, though some were given.
  const std::vector<std::string>& unseen() const { return unseen_; }

 private:
  static std::string_view KeyOf(const Choice& choice) {
    return choice.fused_set.empty() ? choice.wide->name : choice.fused_set;
  }

  absl::StatusOr<Step> Quantized(const Choice& choice) {
    const Scheme& scheme = *choice.layer->scheme;
    const Storage storage = *dialect_.store(scheme.format);
    const Set& set = sets_.at(KeyOf(choice));
    Step step;
    if (set.Passes()) {
      std::vector<SourceTensor> scales;
      for (const Choice* member :
           storage.format.is<NvFp4>() ? set.members : decltype(set.members)())
        scales.push_back(member->wide->quantized_input()->scale);
      step = PassStep(*choice.wide, storage, std::move(scales));
    } else {
      step = QuantizeStep(*choice.wide, storage, choice.fused_set);
      if (statistics_ != nullptr && !storage.stacks) QD_RETURN_IF_ERROR(Calibrate(choice, step));
    }
    if (scheme.inputs != Inputs::kStatic) return step;
    QD_ASSIGN_OR_RETURN(const float scale, InputScale(choice, set, storage));
    step.constants.push_back(FloatConstant(absl::StrCat(ModuleOf(step.name), storage.input_scale),
                                           storage.scalar_shape, scale));
    return step;
  }

  absl::Status Calibrate(const Choice& choice, Step& step) {
    auto& quantize = std::get<Quantize>(step.action);
    QD_ASSIGN_OR_RETURN(quantize.statistics,
                        statistics_->Of(ModuleOf(step.name), quantize.cast.window.columns));
    quantize.cast.kernel.calibrated = quantize.statistics.has_value();
    if (!quantize.statistics && !choice.layer->routed) unseen_.push_back(step.name);
    return absl::OkStatus();
  }

  absl::StatusOr<float> InputScale(const Choice& choice, const Set& set, const Storage& storage) {
    if (const std::optional<float> own = set.InputScale(storage); own && statistics_ == nullptr)
      return *own;
    float amax = 0;
    for (const Choice* member : choice.layer->routed ? std::vector{&choice} : set.members) {
      QD_ASSIGN_OR_RETURN(const float own,
                          ranges_.OfInput(*member->layer, ModuleOf(member->wide->name)));
      amax = std::max(amax, own);
    }
    const float top = storage.format.is<NvFp4>() ? kNvFp4Top : E4M3::kLargest;
    return storage.global_scale_divides ? top / amax : amax / top;
  }

  void AddKvScales(const std::string& module, Step& step) const {
    for (size_t side = 0; side < 2; ++side) {
      std::optional<float> scale = ranges_.KvScale(module, side);
      for (const Dialect* source : {&kCompressedTensors, &kModelOpt}) {
        if (!scale) scale = ReadScalar(model_, absl::StrCat(module, source->kv_scales[side]));
      }
      step.constants.push_back(FloatConstant(absl::StrCat(module, dialect_.kv_scales[side]),
                                             dialect_.store(FormatOf<NvFp4>())->scalar_shape,
                                             scale.value_or(1)));
    }
  }

  const Model& model_;
  const Dialect& dialect_;
  const Statistics* statistics_;
  Ranges ranges_;
  std::map<std::string_view, Set> sets_;
  std::set<std::string> caching_;
  std::vector<std::string> unseen_;
};

}  // namespace

absl::Status AddOutputs(const Model& model, const Architecture& architecture, const Draft& draft,
                        std::span<const Choice> choices, const Statistics* statistics, Plan& plan) {
  Outputs outputs(model, architecture, draft, choices, statistics);
  plan.steps.clear();
  plan.steps.reserve(choices.size());
  for (const Choice& choice : choices) {
    QD_ASSIGN_OR_RETURN(Step step, outputs.For(choice));
    const Layer* layer = choice.layer;
    const Role role = layer == nullptr ? Role::kOther
                      : layer->routed  ? Role::kExperts
                                       : layer->info.role;
    Plan::Share& share =
        plan.roles[{role, std::string(choice.quantized ? layer->scheme->name() : "keep")}];
    ++share.tensors;
    share.input_bytes += step.InputBytes(), share.output_bytes += step.OutputBytes();
    plan.steps.push_back(std::move(step));
  }
  if (!outputs.unseen().empty()) {
    plan.warnings.push_back(absl::StrCat(
        outputs.unseen().size(), " weights have no statistics, and are cast without, such as ",
        outputs.unseen()[0]));
  }
  return absl::OkStatus();
}

}  // namespace quantd
