// How large activations get, for the scales that a checkpoint stores. docs/recipes.md has the
// rules.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/calibration/estimates.h"

namespace quantd {

class Statistics;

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
  const Estimates& estimates() const { return estimates_; }

 private:
  const Estimates estimates_;
  const Statistics* statistics_;
  std::map<std::pair<const Layer*, bool>, float> known_;
};

}  // namespace quantd
