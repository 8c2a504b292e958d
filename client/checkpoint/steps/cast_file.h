// Cast files: safetensors files that hold the plain result of a cast. docs/formats.md has the
// layout.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "client/checkpoint/steps/plan.h"

namespace quantd {

bool IsCastFile(const Model& model);

// Casts every BF16, F16 and F32 tensor, and copies the others.
absl::StatusOr<Plan> PlanCast(const Model& model, Format format, Orientation orientation,
                              const CastOptions& options);

// With no `dtype`, each tensor gets the type that it had.
absl::StatusOr<Plan> PlanUncast(const Model& model, std::optional<DType> dtype);

}  // namespace quantd
