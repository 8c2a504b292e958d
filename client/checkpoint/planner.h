// Plans the jobs on whole models.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/plan.h"

namespace quantd {

// As ParseFormat, but a bare nvfp4 takes the search, and the format must be one that loaders read.
absl::StatusOr<Format> ParseCheckpointFormat(std::string_view name);

// Each of `skip` is a module, which covers what is under it, or "re:" and a regular expression
// that matches from the start of a module's name.
absl::StatusOr<Plan> PlanQuantize(const Model& model, Format format,
                                  const std::vector<std::string>& skip);

// Takes a quantized model or a cast file. With no `dtype`, tensors get the type that they had.
absl::StatusOr<Plan> PlanDequantize(const Model& model, std::optional<DType> dtype);

}  // namespace quantd
