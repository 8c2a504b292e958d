// Tells the Python that runs a model where each of its weights is.
#pragma once

#include "absl/status/statusor.h"
#include "client/checkpoint/model/model.h"

namespace quantd {

// The pieces of each tensor that transformers would load if the model were not quantized, and what
// the config says of activations. quantd/_model/weights.py reads it.
absl::StatusOr<Json> ListWeights(const Model& model);

}  // namespace quantd
