// Reads one row of a source's matrix while planning, when there is no daemon to restore it.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/steps/step.h"

namespace quantd {

// A row as it is stored, which is a column of a matrix that is stored transposed.
absl::StatusOr<std::vector<float>> ReadRow(const WideInput& matrix, int64_t row);
// `matrix` is a checkpoint's, and not a cast file's.
absl::StatusOr<std::vector<float>> ReadRow(const QuantizedInput& matrix, int64_t row);

}  // namespace quantd
