// The compressed-tensors dialect: how its tensors are named and stored, and what its config says.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/plan.h"

namespace quantd::compressed_tensors {

// Refuses a format that the dialect has no scheme for.
absl::Status CheckFormat(Format format);

// The step that quantizes `weight`, a wide matrix whose shape suits the format.
Step Quantize(const SourceTensor& weight, Format format);

// The value of `quantization_config`. `ignore` names every linear layer that is not quantized.
// With `activations`, engines quantize those too, at run time, if the format can with no
// calibration.
Config MakeConfig(Format format, const std::vector<std::string>& ignore, bool activations);

// The format that a `quantization_config` describes.
absl::StatusOr<Format> ReadConfig(const Config& config);

// The steps that restore every tensor of a checkpoint.
absl::StatusOr<std::vector<Step>> Dequantize(const Model& model, Format format, DType dtype);

}  // namespace quantd::compressed_tensors
