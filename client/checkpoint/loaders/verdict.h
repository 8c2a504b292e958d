// Whether a loader will take a checkpoint, and hold the right weights afterwards.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/checkpoint/loaders/activations.h"

namespace quantd {

// A checkpoint, written or planned.
struct Subject {
  const Model& model;
  const Architecture& architecture;
  std::span<const Layer> layers;
  // Null if it is not quantized.
  const Declared* declared = nullptr;
  // The type that a loader takes from it unless it is told another.
  DType dtype = DType::kBf16;
  // Of tensor parallelism.
  int64_t ranks = 1;
  // Where it will be served. Empty if that is not known.
  std::span<const Generation> gpus;
};

// From best to worst.
enum class Effect : uint8_t { kLoads, kUntested, kRaises, kWrongWeights };

struct Fault {
  Effect effect;
  // Of the loader, as "it raises ...".
  std::string why;
  // The quantized layers that cause it. Keeping them cures it. Empty if keeping layers does not.
  std::vector<size_t> cure;
  // Absent if it holds on all.
  std::optional<Generation> gpu;
};

// Those on the subject's GPUs, or with none, on the usual generation. The worst comes first. Empty
// if it loads.
std::vector<Fault> Judge(const Subject& subject, const View& view);

// Whether the loader may run with wrong weights.
bool IsSilent(std::span<const Fault> faults);

struct Verdict {
  // What an engine does on one generation.
  struct OnGpu {
    Generation gpu;
    Effect effect = Effect::kLoads;
    std::string why;
    // If it loads: by the layers that get them, as "nvfp4 layers" or "nvfp4 experts".
    std::map<std::string, Activations> activations;
  };

  Loader loader;
  Effect effect = Effect::kLoads;
  // Both are empty if it loads. `instead` is what to do in its place.
  std::string why, instead;
  bool silent = false;
  // The subject's generations, or all. Empty for transformers, and for an unquantized model.
  std::vector<OnGpu> gpus;
  // What the config asks for, by the same layers.
  std::map<std::string, Activations> declared;

  static Verdict Of(const Subject& subject, const View& view);

  bool fails() const { return effect > Effect::kUntested; }
  // "loads", "fails" or "untested".
  std::string_view Word() const;
  // The generations on which it loads.
  std::vector<Generation> LoadsOn() const;
  // As "vllm 0.35.0: loads on Ada and Hopper", or "vllm 0.35.0: fails: WHY; INSTEAD".
  std::string AsText() const;
  // What else differs by GPU, a sentence each: other failures, and activations that are not the
  // config's.
  std::vector<std::string> Details() const;
};

// An object with a member for each loader.
Config AsJson(std::span<const Verdict> verdicts);

}  // namespace quantd
