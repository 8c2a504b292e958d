// Moves a window's values between rows in memory and a file that stores them transposed, as some
// models do their experts. `place` is a file with `transposed_rows`.
#pragma once

#include "absl/status/status.h"
#include "client/job.h"

namespace quantd {

absl::Status ReadTransposed(const Place& place, const Cast& cast, uint8_t* to);
absl::Status WriteTransposed(const Place& place, const Cast& cast, const uint8_t* from);

}  // namespace quantd
