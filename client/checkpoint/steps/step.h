// One tensor's way from the source to the output.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "client/checkpoint/model/model.h"
#include "kernels/cast.h"

namespace quantd {

// Why a tensor is not quantized.
enum class Reason : uint8_t {
  kVector,
  kNotFloat,
  kNotLinear,
  kEmbedding,
  kHead,
  kTied,
  kNorm,
  kRouter,
  kGate,
  kTower,
  kDraft,
  kConv1d,
  kUnknownStack,
  kStackForEngines,
  kOwnDialectOnly,
  kNotExperts,
  kColumns16,
  kColumns32,
  kColumns64,
  kColumns128,
  kIntegersOnly,
  kBySize,
  kSkipped,
  kSetToKeep,
  kAsStored,
  kTooLossy,
  kFused,
  kForLoader,
  kNotQuantized,
};
// As reports give it.
std::string_view TextOf(Reason reason);

// How a file holds unquantized values. See Place.
struct Strides {
  int64_t pitch = 0, transposed_rows = 0;
};

struct WideInput {
  SourceTensor tensor;
  Strides strides;
};

struct WideOutput {
  TensorEntry tensor;
  Strides strides;
  // A step may write only a part of the tensor, from here. The step with the first part comes
  // first, and the others follow it.
  int64_t offset = 0;
};

struct QuantizedInput {
  // The dequantize that gives its values.
  Cast cast;
  SourceTensor data, scale;
  // Absent unless the format has one.
  SourceTensor global_scale;
  // Of the layer's activations, as the checkpoint stores it.
  std::optional<float> input_scale;
};

// Where a statistics file has those of a layer's inputs.
struct StatisticsInput {
  SourceTensor mean_squares, low_rank;
  // Of their values.
  std::string digest;
  // Of the mean squares. A daemon measures errors as if it were one.
  double mean = 0;
  // Set only for a cast that has `row_weights`.
  SourceTensor row_weights;
};

struct Copy {
  WideInput from;
  WideOutput to;
};

struct Dequantize {
  QuantizedInput from;
  WideOutput to;
};

struct Quantize {
  std::variant<WideInput, QuantizedInput> from;
  Cast cast;
  // One with no dtype is not written. F32 scales may be stored as BF16 or F16.
  PerPart<TensorEntry> to;
  TensorEntry global_scale;
  // The stored global scale is 1/g.
  bool global_scale_divides = false;
  // Steps with the same set share one tensor-wide scale. Empty for none.
  std::string fused_set;
  // Set if the cast is calibrated.
  std::optional<StatisticsInput> statistics;
};

// Keeps a quantized tensor's values exactly, under the target's names. The formats are the same, or
// mxfp4 and then nvfp4.
struct Pass {
  QuantizedInput from;
  Format format;
  TensorEntry data, scale, global_scale;
  bool global_scale_divides = false;
  // From mxfp4: the scales of every tensor that shares its global scale.
  std::vector<SourceTensor> set_scales;

  bool converts() const { return format.index != from.cast.kernel.format.index; }
};

// A small tensor whose bytes the plan holds.
struct Constant {
  TensorEntry tensor;
  std::string bytes;
};

// Writes nothing, and finds how far a quantized tensor is from its original.
struct Compare {
  QuantizedInput from;
  WideInput original;
};

struct Step {
  // Of the wide tensor.
  std::string name;
  std::variant<Copy, Dequantize, Quantize, Compare, Pass> action;
  // Absent if it is cast.
  std::optional<Reason> reason;
  // Written beside it: a shape, and scales of activations and of the KV cache.
  std::vector<Constant> constants;

  static Step Copying(const SourceTensor& tensor, std::optional<Reason> reason = std::nullopt);

  // Null if it does something else.
  template <class Action>
  const Action* As() const {
    return std::get_if<Action>(&action);
  }
  bool Quantizes() const { return As<Quantize>() != nullptr; }
  bool Calibrated() const { return Quantizes() && cast()->kernel.calibrated; }
  // What a daemon runs. Null for a copy or a pass.
  const Cast* cast() const;
  // Null if it reads unquantized values.
  const QuantizedInput* quantized_input() const;
  // These two require a copy or a dequantize.
  const WideOutput& wide_output() const;
  WideOutput& wide_output();
  std::string_view fused_set() const;

  std::vector<SourceTensor> Read() const;
  std::vector<TensorEntry> Written() const;
  int64_t InputBytes() const;
  int64_t OutputBytes() const;
};

// An entry whose size follows from a type and shape that are known to be sound.
TensorEntry Entry(std::string name, std::string dtype, Shape shape);
Constant FloatConstant(std::string name, Shape shape, float value);

}  // namespace quantd
