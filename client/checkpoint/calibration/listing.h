// Tells the Python that runs a model where each of its weights is.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "client/checkpoint/loaders/activations.h"
#include "client/checkpoint/model/model.h"

namespace quantd {

// The pieces of each tensor that transformers would load if the model were not quantized, and the
// activations that `server` gives each, or with none, the config. quantd/_model/weights.py reads
// it.
absl::StatusOr<Json> ListWeights(const Model& model, const std::optional<Server>& server);

}  // namespace quantd
