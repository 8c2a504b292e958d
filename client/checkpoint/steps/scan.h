// Reads a quantized tensor for values that no sound checkpoint has.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "client/checkpoint/steps/step.h"

namespace quantd {

struct Scan {
  // NaN or infinite, or negative where the codes are no integers.
  int64_t bad_scales = 0;
  int64_t nan_codes = 0;
  // No value is larger, once dequantized.
  double bound = 0;

  // `input` is a checkpoint's, and not a cast file's.
  static absl::StatusOr<Scan> Of(const QuantizedInput& input);
  // A line that names the tensor. Empty if it is sound.
  std::string Fault(const QuantizedInput& input) const;
};

}  // namespace quantd
