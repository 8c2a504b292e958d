// How large activations can get, from the weights alone. docs/recipes.md has the rules.
#pragma once

#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/choose/choices.h"
#include "client/checkpoint/loaders/layer.h"

namespace quantd {

// The largest value under an NVFP4 global scale of one.
inline constexpr float kNvFp4Top = 2688;

inline float RangeOfAScaleOfOne(Format format) {
  return format->fp8() ? E4M3::kLargest : kNvFp4Top;
}

class Estimates {
 public:
  Estimates(const Model& model, const Architecture& architecture,
            std::span<const TensorChoice> choices);

  // `module` is `layer`, or one of its experts' matrices.
  absl::StatusOr<float> OfInput(const Layer& layer, std::string_view module) const;
  // Side 0 is an attention module's keys, and 1 its values. Zero if nothing is known.
  absl::StatusOr<float> OfCache(std::string_view module, size_t side) const;

 private:
  absl::StatusOr<std::vector<float>> Magnitudes(std::string_view name, bool of_norm) const;
  absl::StatusOr<std::vector<float>> NormBefore(std::string_view module, bool attention,
                                                bool routed) const;
  absl::StatusOr<std::vector<float>> WidestNorm(std::string_view block, int64_t width) const;
  absl::StatusOr<float> Gain(std::string_view parent, std::span<const std::string_view> leaves,
                             std::span<const float> norm) const;
  absl::StatusOr<float> ByNames(const Layer& layer, std::string_view module) const;
  absl::StatusOr<float> ByShapes(const Layer& layer, std::string_view module) const;

  const Model& model_;
  // Whether the model's norms multiply by 1 + w.
  const bool plus_one_;
  // The step that would write each weight unquantized, and each expert of a stack.
  std::map<std::string_view, const Step*> weights_;
};

}  // namespace quantd
