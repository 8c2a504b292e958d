// The steps that carry a draft out.
#pragma once

#include "absl/status/status.h"
#include "client/checkpoint/choose/choices.h"
#include "client/checkpoint/quantize/planner.h"

namespace quantd {

// Fills in the plan's steps and roles.
absl::Status AddSteps(const Model& model, const Architecture& architecture, const Draft& draft,
                      const Choices& choices, const Evidence& evidence, Plan& plan);

}  // namespace quantd
