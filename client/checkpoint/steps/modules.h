// The steps that take a module's weight into and out of its stored form.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/dialects/dialect.h"
#include "client/checkpoint/steps/plan.h"

namespace quantd {

inline bool IsMatrixWeight(const TensorEntry& tensor) {
  return tensor.shape.size() == 2 && tensor.name.ends_with(".weight");
}

// Quantizes what `wide` would write, which is a matrix or a stack whose shape suits the storage.
// `wide` is a copy, or a dequantize to BF16.
Step QuantizeStep(const Step& wide, const Storage& storage, std::string fused_set);

// Carries over what `wide` would dequantize. See Pass.
Step PassStep(const Step& wide, const Storage& storage, std::vector<SourceTensor> set_scales);

// Absent unless the tensor is one finite, positive number.
std::optional<float> ReadScalar(const Model& model, std::string_view name);

// The steps that restore every tensor of a quantized checkpoint.
absl::StatusOr<std::vector<Step>> RestoringSteps(const Model& model, const Declared& declared,
                                                 DType dtype);

}  // namespace quantd
