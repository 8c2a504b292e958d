#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/checkpoint/loaders/description.h"
#include "client/checkpoint/loaders/kv_cache.h"
#include "client/checkpoint/loaders/rules.h"
#include "client/checkpoint/model/names.h"

namespace quantd {
namespace {

// `index` is that of a quantized layer.
void CheckInEngine(Trial& trial, size_t index, const Scheme& scheme) {
  const Layer& layer = trial.layers[index];
  const std::span cure(&index, 1);
  // CompressedTensorsW8A8Fp8MoEMethod.__init__ in vLLM, and its copy in SGLang.
  if (layer.routed && scheme.format.is<Fp8Tensor>() && scheme.inputs == Inputs::kDynamic) {
    trial.Add(Effect::kRaises, "by tensor",
              absl::StrCat("it raises, since ", layer.module,
                           " has weights by tensor and activations by token"));
  }
  // Neither has a scheme for such experts, nor SGLang for such a layer. vLLM's
  // CompressedTensorsW8A16Fp8 asserts as it prepares the weights.
  if (scheme.format.is<Fp8Block>() && scheme.inputs == Inputs::kWide)
    trial.Add(Effect::kRaises, "wide inputs",
              "it raises for fp8-block with unquantized activations");
  // CompressedTensorsW8A8MXFp8, in SGLang.
  if (trial.Is(Loader::kSglang) && scheme.format.is<MxFp8>())
    trial.Add(Effect::kRaises, "mxfp8", "it raises for mxfp8 on every NVIDIA GPU");
  const int bits = scheme.format->element_bits;
  // WNA16_SUPPORTED_BITS, in SGLang.
  if (trial.Is(Loader::kSglang) && scheme.format->integer && bits != 4 && bits != 8 &&
      layer.info.role != Role::kEmbedding)
    trial.Add(Effect::kRaises, "bits", "it raises for integers of other than 4 or 8 bits", cure);
  // CompressedTensorsEmbeddingWNA16Int leaves a gap at the end of each word.
  if (trial.Is(Loader::kVllm) && layer.info.role == Role::kEmbedding && 32 % bits != 0) {
    const bool fits = layer.columns / (32 / bits) == layer.columns * bits / 32;
    trial.Add(fits ? Effect::kWrongWeights : Effect::kRaises, "embedding",
              absl::StrCat(fits ? "it looks up WRONG rows" : "it raises",
                           ", since it takes an embedding only in 4 or 8 bits"),
              cure);
  }
  // It gives them Mxfp4MoEMethod, which is gpt-oss's.
  if (trial.Is(Loader::kSglang) && trial.In(kCompressedTensors) && layer.routed &&
      scheme.format.is<MxFp4>()) {
    trial.Add(Effect::kWrongWeights, "mxfp4 experts",
              absl::StrCat("it builds ", layer.module,
                           " as gpt-oss's, with biases that the checkpoint does not fill"),
              cure);
  }
  // ModelOptMixedPrecisionConfig.get_quant_method, in SGLang, has no case for the first, and takes
  // the second's scales under DeepSeek's name.
  if (trial.Is(Loader::kSglang) && trial.In(kModelOpt) &&
      (scheme.format.is<Fp8Row>() || scheme.format.is<Fp8Block>())) {
    trial.Add(Effect::kWrongWeights, "modelopt fp8",
              absl::StrCat("it takes the modelopt dialect's FP8 only by tensor, and loads ",
                           layer.module, " WRONG"),
              cure);
  }
  // SGLang's Gemma4Attention builds a whole qkv_proj where keys and values are another layer's, and
  // takes the largest of its three scales.
  if (const std::string attention(ModuleOf(layer.module));
      trial.Is(Loader::kSglang) && LeafOf(layer.module) == "q_proj" &&
      (scheme.format->has_global_scale || scheme.format.is<Fp8Tensor>()) &&
      CacheOwner(trial.model, attention) != attention &&
      std::ranges::count(trial.layers, attention + ".k_proj", &Layer::module) == 0) {
    trial.Add(
        Effect::kWrongWeights, "lone queries",
        absl::StrCat(
            "it joins ", layer.module,
            " to keys and values that the checkpoint lacks, and may take a WRONG scale from them"),
        cure);
  }
  if (layer.info.float8_at_least && !scheme.format->fp8()) {
    trial.Add(Effect::kRaises, "float8",
              absl::StrCat("it raises, since it takes ", layer.module, " only in BF16 or FP8"),
              cure);
  }
}

void CheckExpertsInTransformers(Trial& trial, size_t index, const Scheme& scheme) {
  const Layer& layer = trial.layers[index];
  const Architecture& architecture = trial.architecture;
  const std::span cure(&index, 1);
  if (trial.In(kGptOss) ||
      (architecture.splits_from_compressed_tensors() && trial.In(kCompressedTensors)))
    return;
  // conversion_mapping.py has no entry that gathers this model's experts.
  if (architecture.loads_only_stacks()) {
    trial.Add(Effect::kWrongWeights, "stacks",
              absl::StrCat("it does not load this model's quantized experts, and starts ",
                           layer.module, " from RANDOM numbers"),
              cure);
  } else if (scheme.format->has_global_scale && trial.In(kCompressedTensors) &&
             (architecture.stacking() != Stacking::kUnknown || !architecture.known())) {
    trial.Add(Effect::kWrongWeights, "global scales",
              "it ignores the global scales of nvfp4 experts, and loads WRONG weights with no "
              "error (huggingface/transformers#48371)",
              cure);
  }
}

void CheckInTransformers(Trial& trial, size_t index, const Scheme& scheme) {
  const Layer& layer = trial.layers[index];
  const std::span cure(&index, 1);
  if (layer.routed) CheckExpertsInTransformers(trial, index, scheme);
  // Fp8Dequantize, in integrations/finegrained_fp8.py, takes the block's size from the shapes.
  const auto ragged = [](int64_t size) {
    return size > Fp8Block::kRegionRows && size % Fp8Block::kRegionRows != 0;
  };
  if (trial.In(kDeepSeekFp8) && (ragged(layer.rows) || ragged(layer.columns))) {
    trial.Add(Effect::kWrongWeights, "ragged",
              absl::StrCat(layer.module,
                           " ends in a part of a block, which it misreads when it dequantizes this "
                           "dialect"),
              cure);
  }
  // Its converters move `weight` alone. Where there is a record, that tells which formats survive.
  if (layer.info.reshaped && !trial.view.untested.empty()) {
    trial.Add(Effect::kWrongWeights, "reshaped",
              absl::StrCat("it splits or joins ", layer.module, " on load, and loses its scales"),
              cure);
  }
  // compressed-tensors gives these formats' weights back in BF16 (compressed-tensors#839).
  if (trial.In(kCompressedTensors) && !scheme.format->float_scales() &&
      trial.dtype != DType::kBf16) {
    trial.Add(Effect::kRaises, "dtype",
              absl::StrCat("it raises in the first forward pass, since it restores ",
                           scheme.format->name, " to bfloat16, and the config's dtype is another"));
  }
}

// compressed-tensors restores the weights as the whole model is first called, and generate() calls
// the encoder before that.
void CheckEncoderInTransformers(Trial& trial) {
  if (!trial.In(kCompressedTensors) || !QuantizesAnEncoder(trial.model, trial.layers)) return;
  if (Member(trial.declared->quantization, "dequantize") != true) {
    trial.Add(Effect::kRaises, "encoder",
              "generate() raises, since the encoder's weights are not yet restored");
  } else if (!CanBeRestoredOnLoad(trial.layers)) {
    trial.Add(
        Effect::kWrongWeights, "encoder",
        "with \"dequantize\" in the config, it reads every layer in the first group's format");
  }
}

// Its converter for compressed-tensors looks for `weight_packed` in every layer's experts
// (llm-compressor#3069).
void CheckKeptExpertsInTransformers(Trial& trial) {
  if (!trial.In(kCompressedTensors) || trial.architecture.stacking() == Stacking::kUnknown ||
      trial.architecture.loads_only_stacks())
    return;
  const auto kept = std::ranges::find_if(trial.layers, [](const Layer& layer) {
    return layer.routed && !layer.scheme && layer.stacks.empty() && layer.info.kind != Kind::kDraft;
  });
  const auto packed = std::ranges::find_if(trial.layers, [](const Layer& layer) {
    return layer.scheme && layer.scheme->format->packed();
  });
  if (packed == trial.layers.end() || kept == trial.layers.end()) return;
  // It raises only as it joins a gate and an up projection.
  const bool gateless = trial.model.Find(kept->module + ".0.up_proj.weight") &&
                        !trial.model.Find(kept->module + ".0.gate_proj.weight");
  trial.Add(gateless ? Effect::kWrongWeights : Effect::kRaises, "kept experts",
            absl::StrCat(gateless ? "it loads WRONG experts with no error" : "it raises",
                         ", since ", kept->module, " is kept in an ",
                         packed->scheme->format->integer ? "integer" : "FP4", " checkpoint"));
}

// get_experts_scheme, in integrations/compressed_tensors.py, finds one scheme for all the experts
// that it stacks.
void CheckMixedExpertsInTransformers(Trial& trial) {
  if (!trial.In(kCompressedTensors) || !trial.architecture.stacks_quantized_experts()) return;
  const Config& groups = Member(trial.declared->quantization, "config_groups");
  const auto first_with = [&](auto matches) {
    return std::find_if(groups.begin(), groups.end(), [&](const Config& group) {
      const Config& targets = Member(group, "targets");
      return std::any_of(targets.begin(), targets.end(),
                         [&](const Config& target) { return matches(Text(target)); });
    });
  };
  auto group = first_with([](const std::string& target) {
    return target.starts_with("re:") && absl::StrContains(target, "experts");
  });
  if (group == groups.end())
    group = first_with([](const std::string& target) { return !target.starts_with("re:"); });
  if (group == groups.end()) group = groups.begin();
  const Config alone = {{"config_groups", Config::array({*group})}};
  const Format taken = kCompressedTensors.read(alone).value().scheme_of("").format;
  for (size_t i = 0; i < trial.layers.size(); ++i) {
    const Layer& layer = trial.layers[i];
    if (!layer.routed || !layer.scheme || layer.scheme->format.index == taken.index ||
        (layer.scheme->format->fp8() && taken->fp8()))
      continue;
    trial.Add(Effect::kWrongWeights, "mixed experts",
              absl::StrCat("it reads every layer's experts as ", taken->name, ", and ",
                           layer.module, " is ", layer.scheme->name()),
              {&i, 1});
  }
}

// AUTO_QUANTIZER_MAPPING, in quantizers/auto.py, lacks the dialect, so the tensors are loaded as if
// they were wide. That raises only where a packed weight meets a parameter of another shape.
void CheckModelOptInTransformers(Trial& trial) {
  const Architecture& architecture = trial.architecture;
  const bool raises = std::ranges::any_of(trial.layers, [&](const Layer& layer) {
    return layer.scheme && layer.scheme->format->packed() &&
           (!layer.routed ||
            (!architecture.loads_only_stacks() && !architecture.splits_from_compressed_tensors()));
  });
  trial.Add(raises ? Effect::kRaises : Effect::kWrongWeights, "dialect",
            absl::StrCat("it does not read the modelopt dialect",
                         raises ? "" : ", and loads WRONG weights with no error"));
}

// With one shared expert, determine_num_fused_shared_experts may load it as one more routed expert,
// unless the config keeps it.
void CheckSharedExpertsInSglang(Trial& trial) {
  if (!trial.In(kCompressedTensors) || trial.model.Setting("n_shared_experts") != 1) return;
  const auto routed = std::ranges::find_if(
      trial.layers, [](const Layer& layer) { return layer.routed && layer.scheme; });
  for (size_t i = 0; i < trial.layers.size() && routed != trial.layers.end(); ++i) {
    const Layer& layer = trial.layers[i];
    if (layer.info.role != Role::kSharedExperts || !layer.scheme || layer.scheme == routed->scheme)
      continue;
    trial.Add(Effect::kRaises, "shared experts",
              absl::StrCat("it may load ", layer.module,
                           " among the routed experts, whose scheme is another"),
              {&i, 1});
  }
}

}  // namespace

void CheckQuirks(Trial& trial) {
  const bool transformers = trial.Is(Loader::kTransformers);
  if (transformers && trial.In(kModelOpt)) return CheckModelOptInTransformers(trial);
  if (transformers) CheckKeptExpertsInTransformers(trial), CheckEncoderInTransformers(trial);
  if (transformers) CheckMixedExpertsInTransformers(trial);
  if (trial.Is(Loader::kSglang)) CheckSharedExpertsInSglang(trial);
  for (size_t i = 0; i < trial.layers.size(); ++i) {
    const Layer& layer = trial.layers[i];
    if (!layer.scheme) continue;
    (transformers ? CheckInTransformers : CheckInEngine)(trial, i, *layer.scheme);
    // Each holds a layer's experts in two tensors.
    if (!layer.odd_parts.empty()) {
      trial.Add(Effect::kRaises, "partial",
                absl::StrCat("only a part of ", layer.module,
                             " is quantized, and it runs a layer's experts in one format"),
                {&i, 1});
    }
  }
}

}  // namespace quantd
