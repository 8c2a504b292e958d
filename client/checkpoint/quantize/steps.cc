#include "client/checkpoint/quantize/steps.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "client/checkpoint/calibration/ranges.h"
#include "client/checkpoint/calibration/statistics.h"
#include "client/checkpoint/loaders/kv_cache.h"
#include "client/checkpoint/model/names.h"
#include "client/checkpoint/steps/modules.h"

namespace quantd {
namespace {

using ScaleSet = std::span<const TensorChoice* const>;

// The source's input scale, if it holds for the output.
std::optional<float> StoredInputScale(ScaleSet set, const Storage& storage) {
  const QuantizedInput* first = set[0]->wide->quantized_input();
  const bool alike = std::ranges::all_of(set, [&](const TensorChoice* member) {
    const QuantizedInput* input = member->wide->quantized_input();
    return input != nullptr && input->input_scale && input->input_scale == first->input_scale &&
           input->cast.kernel.format.index == storage.format.index;
  });
  if (!alike) return std::nullopt;
  return first->cast.options.global_scale_divides == storage.global_scale_divides
             ? *first->input_scale
             : 1 / *first->input_scale;
}

// vLLM recovers MLA's kv_b_proj by passing an identity through it. One is exact in FP8 and in NVFP4
// where the range is 448 times a power of two.
float RangeWithAnExactOne(float range) {
  constexpr float kRoundingSlack = 0x1p-16F;
  const float octaves = std::ceil(std::log2(range / E4M3::kLargest) - kRoundingSlack);
  return E4M3::kLargest * std::exp2(std::max(octaves, -6.0F));
}

class StepMaker {
 public:
  StepMaker(const Model& model, const Architecture& architecture, const Draft& draft,
            const Choices& choices, const Evidence& evidence)
      : model_(model),
        dialect_(*draft.target.dialect),
        choices_(choices),
        statistics_(evidence.statistics),
        headers_only_(evidence.headers_only),
        ranges_(model, architecture, choices.tensors(), evidence.statistics) {
    if (draft.target.kv_cache()) {
      for (std::string& module : CachingModules(model, draft.layers))
        caching_.insert(std::move(module));
    }
  }

  absl::StatusOr<Step> For(const TensorChoice& choice) {
    const std::optional<Scheme> scheme = SchemeOf(choice.outcome);
    QD_ASSIGN_OR_RETURN(Step step, scheme ? Quantized(choice, *scheme) : *choice.wide);
    if (const std::optional<Reason> reason = ReasonOf(choice.outcome)) step.reason = reason;
    // The first of an attention's weights brings its KV scales.
    const std::string parent(ModuleOf(ModuleOf(step.name)));
    if (caching_.erase(parent) > 0) QD_RETURN_IF_ERROR(AddKvScales(parent, step));
    return step;
  }

  // The weights that were cast with no statistics, though some were given. An expert that was
  // seldom chosen is not among them.
  const std::vector<std::string>& unseen() const { return unseen_; }
  // The same for caches.
  const std::set<std::string>& unmeasured() const { return unmeasured_; }

 private:
  absl::StatusOr<Step> Quantized(const TensorChoice& choice, const Scheme& scheme) {
    const Storage storage = *dialect_.store(scheme.format);
    const ScaleSet set = choices_.ScaleSetOf(choice);
    Step step;
    if (std::holds_alternative<ToPass>(choice.outcome)) {
      std::vector<SourceTensor> scales;
      for (const TensorChoice* member : storage.format.is<NvFp4>() ? set : ScaleSet())
        scales.push_back(member->wide->quantized_input()->scale);
      step = PassStep(*choice.wide, storage, std::move(scales));
    } else {
      step = QuantizeStep(*choice.wide, storage, choice.scale_set);
      if (statistics_ != nullptr && !storage.stacks) QD_RETURN_IF_ERROR(Calibrate(choice, step));
    }
    if (scheme.inputs != Inputs::kStatic) return step;
    QD_ASSIGN_OR_RETURN(const float scale, InputScale(choice, set, storage));
    step.constants.push_back(FloatConstant(absl::StrCat(ModuleOf(step.name), storage.input_scale),
                                           storage.scalar_shape, scale));
    return step;
  }

  absl::Status Calibrate(const TensorChoice& choice, Step& step) {
    auto& quantize = std::get<Quantize>(step.action);
    QD_ASSIGN_OR_RETURN(quantize.statistics,
                        statistics_->Of(ModuleOf(step.name), quantize.cast.window.columns));
    quantize.cast.kernel.calibrated = quantize.statistics.has_value();
    if (!quantize.statistics &&
        (!choice.layer->routed || statistics_->Amax(ModuleOf(step.name)) == 0))
      unseen_.push_back(step.name);
    return absl::OkStatus();
  }

  absl::StatusOr<float> InputScale(const TensorChoice& choice, ScaleSet set,
                                   const Storage& storage) {
    if (headers_only_) return NAN;
    const float top = storage.format.is<NvFp4>() ? kNvFp4Top : E4M3::kLargest;
    const bool latent = LeafOf(choice.layer->module) == "kv_b_proj";
    const auto scale_for = [&](float range) {
      if (latent) range = RangeWithAnExactOne(range);
      return storage.global_scale_divides ? top / range : range / top;
    };
    if (const std::optional<float> own = StoredInputScale(set, storage);
        own && statistics_ == nullptr)
      return latent ? scale_for(storage.global_scale_divides ? top / *own : top * *own) : *own;
    float amax = 0;
    const TensorChoice* const alone = &choice;
    for (const TensorChoice* member : choice.layer->routed ? ScaleSet(&alone, 1) : set) {
      QD_ASSIGN_OR_RETURN(const float own,
                          ranges_.OfInput(*member->layer, ModuleOf(member->wide->name)));
      amax = std::max(amax, own);
    }
    return scale_for(amax);
  }

  absl::Status AddKvScales(const std::string& module, Step& step) {
    const std::string owner = CacheOwner(model_, module);
    for (size_t side = 0; side < 2; ++side) {
      std::optional<float> scale = ranges_.KvScale(owner, side);
      if (!scale && statistics_ != nullptr) unmeasured_.insert(owner);
      for (const Dialect* source : {&kCompressedTensors, &kModelOpt}) {
        if (!scale) scale = ReadScalar(model_, absl::StrCat(owner, source->kv_scales[side]));
      }
      if (!scale && !headers_only_) {
        QD_ASSIGN_OR_RETURN(const float range, ranges_.estimates().OfCache(owner, side));
        scale = std::max(range / E4M3::kLargest, 1.0F);
      }
      step.constants.push_back(FloatConstant(absl::StrCat(module, dialect_.kv_scales[side]),
                                             dialect_.store(FormatOf<NvFp4>())->scalar_shape,
                                             scale.value_or(1)));
    }
    return absl::OkStatus();
  }

  const Model& model_;
  const Dialect& dialect_;
  const Choices& choices_;
  const Statistics* statistics_;
  const bool headers_only_;
  Ranges ranges_;
  std::set<std::string> caching_, unmeasured_;
  std::vector<std::string> unseen_;
};

}  // namespace

absl::Status AddSteps(const Model& model, const Architecture& architecture, const Draft& draft,
                      const Choices& choices, const Evidence& evidence, Plan& plan) {
  StepMaker maker(model, architecture, draft, choices, evidence);
  plan.steps.clear();
  plan.steps.reserve(choices.tensors().size());
  for (const TensorChoice& choice : choices.tensors()) {
    QD_ASSIGN_OR_RETURN(Step step, maker.For(choice));
    const std::optional<Scheme> scheme = SchemeOf(choice.outcome);
    const Layer* layer = choice.layer;
    const bool other = layer == nullptr || (IsEnd(layer->info.role) && !scheme);
    const Role role = other ? Role::kOther : layer->routed ? Role::kExperts : layer->info.role;
    Plan::Share& share = plan.roles[{role, std::string(scheme ? scheme->name() : "keep")}];
    ++share.tensors;
    share.input_bytes += step.InputBytes(), share.output_bytes += step.OutputBytes();
    plan.steps.push_back(std::move(step));
  }
  if (!maker.unseen().empty()) {
    plan.warnings.push_back(absl::StrCat(
        maker.unseen().size(), " weights have no statistics, and are cast without, such as ",
        maker.unseen()[0]));
  }
  if (!maker.unmeasured().empty()) {
    plan.warnings.push_back(absl::StrCat(
        maker.unmeasured().size(),
        " KV caches have no statistics, so their scales are not measured, such as that of ",
        *maker.unmeasured().begin()));
  }
  return absl::OkStatus();
}

}  // namespace quantd
