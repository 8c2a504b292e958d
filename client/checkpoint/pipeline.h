// Carries a plan out. There is one pipeline, whether the bytes travel or stay on shared storage.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/plan.h"
#include "client/client.h"

namespace quantd {

struct Outcome {
  // For each step. Zero unless the plan is of weights and the step quantizes.
  std::vector<CastError> errors;
  // The tensors that held a NaN or an infinity, where the plan allows that.
  std::vector<std::string> nonfinite;
  // Whether the daemons opened the files themselves.
  bool shared_input = false, shared_output = false;
};

// The bytes that `progress` will be told of in all.
int64_t WorkBytes(const Plan& plan);

// Writes the whole output into `folder`, which is a real path.
absl::StatusOr<Outcome> RunPlan(const Plan& plan, const Model& source,
                                const std::filesystem::path& folder, const Client& client,
                                const Client::Progress& progress);

// Writes nothing, and gives each step's error. Every step is a quantize, or a dequantize that has
// the originals in inputs[kValues].
absl::StatusOr<std::vector<CastError>> MeasurePlan(const Plan& plan, const Client& client,
                                                   const Client::Progress& progress);

}  // namespace quantd
