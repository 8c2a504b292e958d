#include "client/job.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace quantd {
namespace {

// Signed, since every vector instruction set has a signed maximum.
template <class Signed>
uint32_t LargestMagnitude(const uint8_t* values, int64_t count) {
  Signed most = 0;
  for (int64_t i = 0; i < count; ++i) {
    Signed bits = 0;
    std::memcpy(&bits, values + i * sizeof(bits), sizeof(bits));
    most = std::max(most, static_cast<Signed>(bits & std::numeric_limits<Signed>::max()));
  }
  return most;
}

}  // namespace

double CastError::SqnrDb() const {
  return noise == 0 ? std::numeric_limits<double>::infinity() : 10 * std::log10(signal / noise);
}

CastError& CastError::operator+=(const CastError& other) {
  signal += other.signal;
  noise += other.noise;
  worst = FloatFrom(std::max(BitsOf(worst), BitsOf(other.worst)));
  return *this;
}

Job Job::AmaxPass() const {
  Job pass{.name = name,
           .cast = cast.AmaxPass(),
           .places = places,
           .source = source,
           .refuse_nonfinite = refuse_nonfinite};
  // An amax is the same in any order, so whole matrices are read as they lie.
  const int64_t run = places[kValues].transposed_rows;
  if (run != 0 && cast.window.rows % run == 0 && !cast.kernel.hadamard) {
    pass.places[kValues].transposed_rows = 0;
    pass.cast.window = Window::Whole(cast.window.rows / run * cast.window.columns, run);
  }
  return pass;
}

int64_t Job::StoredRowBytes(Part part) const {
  const int64_t transposed = places[part].transposed_rows;
  return transposed == 0 ? cast.ExtentOf(part).row_bytes : transposed * SizeOf(cast.kernel.dtype);
}

bool Job::Reads(Part part) const {
  if (part == kValues)
    return cast.kernel.op == Op::kDequantize ? measuring == Measuring::kOnly : source == nullptr;
  return cast.Uses(part) && !cast.Writes(part) && part != kStatistics;
}

uint32_t AmaxBits(DType dtype, const uint8_t* values, int64_t count) {
  if (dtype == DType::kF32) return LargestMagnitude<int32_t>(values, count);
  return BitsOf(WidenScalar(dtype, LargestMagnitude<int16_t>(values, count)));
}

float WidenScalar(DType dtype, uint32_t bits) {
  if (dtype == DType::kF32) return FloatFrom(bits);
  if (dtype == DType::kBf16) return FloatFrom(bits << 16);
  return static_cast<float>(std::bit_cast<_Float16>(static_cast<uint16_t>(bits)));
}

uint32_t NarrowScalar(DType dtype, float value) {
  if (dtype == DType::kF32) return BitsOf(value);
  if (dtype == DType::kBf16) return BitsOf(value) >> 16;
  return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
}

}  // namespace quantd
