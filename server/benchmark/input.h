// The benchmarks' input, and what a cast does to it.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/cast.h"
#include "kernels/device.h"

namespace quantd {

// A bound on the input's magnitudes, for casts that are given their amax.
inline constexpr float kBenchmarkAmax = 6;

// Fills device memory with seeded standard normal values. They repeat, with a prime period.
absl::Status FillWithNormal(Stream& stream, DType dtype, uint8_t* to, int64_t bytes);

// The mean squared error of the cast's round trip, over one period of that input. Every back end
// gives the same bytes, so this runs on the CPU.
absl::StatusOr<double> RoundTripError(const Cast& cast);

}  // namespace quantd
