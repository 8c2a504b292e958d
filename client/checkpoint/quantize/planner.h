// Plans the jobs on whole models.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "client/checkpoint/steps/plan.h"
#include "client/checkpoint/choose/target.h"

namespace quantd {

// The model may be quantized itself.
absl::StatusOr<Plan> PlanQuantize(const Model& model, const Request& request);

// The model as loaders take it unquantized, whether or not it is.
absl::StatusOr<Plan> PlanUnquantized(const Model& model);

// Takes a quantized model or a cast file. With no `dtype`, tensors get the type that they had.
absl::StatusOr<Plan> PlanDequantize(const Model& model, std::optional<DType> dtype);

}  // namespace quantd
