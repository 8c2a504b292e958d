#include "server/benchmark/input.h"

#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

#include "base/status_macros.h"
#include "kernels/cpu/device.h"
#include "kernels/launch_list.h"

namespace quantd {
namespace {

constexpr int64_t kPeriod = 1048573;

std::vector<uint8_t> MakePeriod(DType dtype) {
  std::mt19937_64 random(
      0);  // NOLINT(cert-*,bugprone-random-generator-seed): runs must be comparable.
  std::normal_distribution<float> normal;
  std::vector<uint8_t> bytes(kPeriod * SizeOf(dtype));
  for (int64_t i = 0; i < kPeriod; ++i) {
    const float x = std::clamp(normal(random), -kBenchmarkAmax, kBenchmarkAmax);
    uint32_t bits = BitsOf(x);
    if (dtype == DType::kBf16) bits = (bits + 0x8000) >> 16;
    // Scaled so, the exponent and mantissa of the F16 are a field of the F32.
    if (dtype == DType::kF16)
      bits = ((MagnitudeBits(x * 0x1p-112F) + 0x1000) >> 13) | (bits >> 31 << 15);
    std::memcpy(&bytes[i * SizeOf(dtype)], &bits, SizeOf(dtype));
  }
  return bytes;
}

}  // namespace

absl::Status FillWithNormal(Stream& stream, DType dtype, uint8_t* to, int64_t bytes) {
  static std::array periods = {MakePeriod(kDTypes[0]), MakePeriod(kDTypes[1]),
                               MakePeriod(kDTypes[2])};
  std::vector<uint8_t>& period = periods[static_cast<size_t>(dtype)];
  QD_RETURN_IF_ERROR(stream.CopyBytes(to, period.data(), std::min(bytes, std::ssize(period))));
  for (int64_t done = std::ssize(period); done < bytes; done *= 2) {
    QD_RETURN_IF_ERROR(stream.CopyBytes(to + done, to, std::min(done, bytes - done)));
  }
  return stream.Finish().status();
}

absl::StatusOr<double> RoundTripError(const Cast& cast) {
  if (cast.kernel.op == Op::kTraffic) return 0;
  // Transposing leaves normal input normal, so the row-wise cast stands for every orientation.
  const int64_t columns = RoundUp<int64_t>(std::min<int64_t>(cast.window.columns, 1 << 16), 32);
  const int64_t rows = std::min(cast.window.rows, std::max<int64_t>(kPeriod / columns, 16));
  const Cast there{{Op::kQuantize, cast.kernel.format, cast.kernel.dtype},
                   Window::Whole(rows, columns),
                   {.amax = cast.options.amax, .stochastic_seed = cast.options.stochastic_seed}};
  const std::unique_ptr<Device> cpu = cpu::NewDevice("cpu", 1);
  QD_ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, cpu->NewStream());
  QD_ASSIGN_OR_RETURN(const Memory memory, cpu->Allocate(there.DenseBytes() + rows * columns * 4));
  const PerPart<Plane> planes = there.DensePlanes(memory.data());
  QD_RETURN_IF_ERROR(FillWithNormal(*stream, there.kernel.dtype, planes[kValues].bytes,
                                    there.ExtentOf(kValues).bytes()));
  TaskResult result{};
  LaunchList list;
  list.Add(there, planes, &result);
  list.AddErrorMeasurement(there, planes, memory.data() + there.DenseBytes(), &result, 1);
  QD_RETURN_IF_ERROR(list.Enqueue(*stream));
  QD_RETURN_IF_ERROR(stream->Finish().status());
  return result.noise / static_cast<double>(rows * columns);
}

}  // namespace quantd
