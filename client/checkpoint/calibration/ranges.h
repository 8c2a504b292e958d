// How large activations get, for the scales that a checkpoint stores. docs/recipes.md has the
// rules.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/choose/choices.h"
#include "client/checkpoint/loaders/layer.h"

namespace quantd {

class Statistics;

// The largest value under an NVFP4 global scale of one.
inline constexpr float kNvFp4Top = 2688;

// The attention modules that keep keys and values.
std::vector<std::string> CachingModules(const Model& model, std::span<const Layer> layers);

class Ranges {
 public:
  // `statistics` may be null.
  Ranges(const Model& model, const Architecture& architecture,
         std::span<const TensorChoice> choices, const Statistics* statistics);

  // The largest magnitude to make room for in the input of `module`, which is `layer` or one of its
  // experts' matrices. It is the same for all the experts.
  absl::StatusOr<float> OfInput(const Layer& layer, std::string_view module);
  // Side 0 is the keys', and 1 the values'. Absent unless it was measured.
  std::optional<float> KvScale(std::string_view module, size_t side) const;

 private:
  absl::StatusOr<float> Estimate(const Layer& layer, std::string_view module) const;
  absl::StatusOr<std::vector<float>> NormBefore(const Layer& layer) const;
  absl::StatusOr<float> Gain(std::string_view parent, std::span<const std::string_view> leaves,
                             std::span<const float> norm) const;

  const Model& model_;
  const Statistics* statistics_;
  // Whether the model's norms multiply by 1 + w.
  const bool plus_one_;
  // The step that would write each weight unquantized, and each expert of a stack.
  std::map<std::string_view, const Step*> weights_;
  std::map<std::pair<const Layer*, bool>, float> known_;
};

}  // namespace quantd
