// The steps that carry a draft out.
#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/choose/survey.h"
#include "client/checkpoint/steps/plan.h"

namespace quantd {

// Fills in the plan's steps and roles. `statistics` may be null.
absl::Status AddOutputs(const Model& model, const Architecture& architecture, const Draft& draft,
                        std::span<const Choice> choices, const Statistics* statistics, Plan& plan);

}  // namespace quantd
