// The ways in which checkpoints name and store quantized weights, and describe them in their
// config.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/model/model.h"
#include "kernels/format.h"

namespace quantd {

inline constexpr std::string_view kQuantizationKey = "quantization_config";
inline constexpr std::string_view kModelOptConfigName = "hf_quant_config.json";

// What a config says of a layer's activations.
enum class Inputs : uint8_t {
  kWide,
  // Quantized as they come, by token or by group, as suits the weights.
  kDynamic,
  kDynamicByTensor,
  // With scales that the checkpoint stores.
  kStatic,
};

struct Scheme {
  Format format;
  Inputs inputs = Inputs::kWide;

  // A rule is no part of what is stored.
  bool operator==(const Scheme& other) const {
    return format.index == other.format.index && inputs == other.inputs;
  }
  bool w4a4() const { return format.is<NvFp4>() && inputs == Inputs::kStatic; }
  // As --format takes it, less any rule.
  std::string_view name() const { return w4a4() ? kW4a4Name : format->name; }

  static constexpr std::string_view kW4a4Name = "nvfp4-w4a4";
};

// The tensors of one quantized module. The names follow the module's.
struct Storage {
  Format format;
  Inputs usual_inputs = Inputs::kWide;
  std::string data = ".weight", data_type = "F8_E4M3";
  // An empty type is the weight's own.
  std::string scale = ".weight_scale", scale_type;
  // What other tools call the scale.
  std::vector<std::string> other_scales;
  // Gives the scale's shape, if that is not the matrix of its regions.
  Shape (*scale_shape)(const Shape& regions) = nullptr;
  // nvfp4 only.
  std::string global_scale;
  // For Inputs::kStatic.
  std::string input_scale = ".input_scale";
  // Of those two.
  Shape scalar_shape;
  bool global_scale_divides = false;
  // Holds the weight's shape. Empty for none.
  std::string shape;
  // The dialect has it, but loaders take it only from the model's own makers.
  bool read_only = false;
  // gpt-oss's way: only stacks of experts are quantized, and they stay stacks. A stack [E,K,N] has
  // data [E,N,K/32,16] and scales [E,N,K/32], whose names follow its own.
  bool stacks = false;
};

// Some of a model's layers, under every name that a loader may give them.
struct Names {
  // As the checkpoint has them.
  std::vector<std::string> stored;
  // Loaders' own names, one by one.
  std::vector<std::string> aliases;
  // Expressions that cover both.
  std::vector<std::string> patterns;
  // What a loader that reads no expression looks up, where it is not a stored name.
  std::vector<std::string> spelled_out;
};

// What a config must say.
struct Description {
  // Of every linear layer that is not named below.
  Scheme scheme;
  std::vector<std::pair<Scheme, Names>> others;
  Names kept;
  // Those that have `scheme`, for a config that must name every layer.
  Names usual;
  bool names_usual = false;
  // The KV cache is in FP8, with stored scales.
  bool kv_cache = false;
  // transformers is to restore the weights as it loads them, and not as the model is first called.
  bool restore_on_load = false;
};

struct Dialect;

// What a checkpoint's config says.
struct Declared {
  const Dialect* dialect = nullptr;
  // The object that says it.
  Config quantization;
  // The scheme that a module of this name has if it is quantized at all.
  std::function<Scheme(const std::string& module)> scheme_of;
  // Whether a linear layer of this name is quantized unless it is listed as kept, and whether it is
  // listed.
  std::function<bool(const std::string& module)> targets, lists;
  bool kv_cache = false;

  bool Selects(const std::string& module) const { return targets(module) && !lists(module); }
  Storage StorageOf(const std::string& module) const;
};

struct Dialect {
  // As --dialect takes it, which is also its `quant_method`.
  std::string_view name;
  // Refuses a format that the dialect has no honest scheme for.
  absl::StatusOr<Storage> (*store)(Format format);
  // The value of `quantization_config`. It may add other files, by name.
  Config (*describe)(const Description& description, std::map<std::string, Config>& files);
  absl::StatusOr<Declared> (*read)(const Config& quantization);
  // What the names of an attention module's KV scales end with. Empty if the dialect has none.
  std::array<std::string_view, 2> kv_scales;
};

extern const Dialect kCompressedTensors, kDeepSeekFp8, kModelOpt, kGptOss;

absl::StatusOr<const Dialect*> FindDialect(std::string_view name);

bool DeclaresQuantization(const Model& model);
absl::StatusOr<Declared> ReadDeclared(const Model& model);

}  // namespace quantd
