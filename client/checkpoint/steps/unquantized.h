// Plans that write a model with no quantized tensor.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "client/checkpoint/steps/plan.h"

namespace quantd {

// A copy or a dequantize to `dtype` for each tensor, whether or not the model is quantized.
absl::StatusOr<Plan> PlanWide(const Model& model, DType dtype);

// The model as loaders take it unquantized, whether or not it is.
absl::StatusOr<Plan> PlanUnquantized(const Model& model);

// Takes a quantized model or a cast file. With no `dtype`, tensors get the type that they had.
absl::StatusOr<Plan> PlanDequantize(const Model& model, std::optional<DType> dtype);

}  // namespace quantd
