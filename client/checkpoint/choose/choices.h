// A draft, spelled out for each of the output's weights.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/checkpoint/choose/survey.h"

namespace quantd {

struct TensorChoice {
  // Would write it unquantized.
  const Step* wide = nullptr;
  // Null if it is of no layer.
  const Layer* layer = nullptr;
  Outcome outcome;
  // Those that share a tensor-wide scale have the same: a fused set, or some of a layer's experts.
  // Empty for none.
  std::string scale_set;
};

// It points into the survey and the draft.
class Choices {
 public:
  Choices(const Survey& survey, const Chooser& chooser, const Draft& draft);
  Choices(const Choices&) = delete;
  Choices& operator=(const Choices&) = delete;

  std::span<const TensorChoice> tensors() const { return tensors_; }
  // Of one that has a scheme: itself, and those that share its scale.
  std::span<const TensorChoice* const> ScaleSetOf(const TensorChoice& choice) const;

 private:
  void Add(const Survey::Weight& weight, const Chooser& chooser, const Draft& draft);

  std::vector<TensorChoice> tensors_;
  std::map<std::string_view, std::vector<const TensorChoice*>> scale_sets_;
};

}  // namespace quantd
