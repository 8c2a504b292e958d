// Times one cast on a device, beside a traffic-only kernel. docs/performance.md has the method.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cast.h"
#include "kernels/cross_check.h"
#include "kernels/device.h"

namespace quantd {

struct BenchmarkCase {
  // Whole tensors with one kernel, cast in one launch. With Op::kTraffic each is a plain copy.
  std::vector<Cast> casts;
  int samples = 10;
  bool graph = true;
  bool rotate = true;
};

struct BenchmarkResult {
  // The time of one cast in each sample, in the order taken.
  std::vector<double> seconds;
  // The same for the traffic-only kernel; for a cast with an amax pass, plus a read pass.
  std::vector<double> traffic_seconds;
  // The input and every output, each counted once.
  int64_t bytes = 0;
  // The round trip's mean squared error, on standard normal input.
  double mse = 0;
  int launches_per_sample = 0;
  // The bytes that one sample touches. Under three times the cache, the cache helps.
  int64_t footprint = 0;
  // The worst that was seen among the samples.
  DeviceState state;
};

// Not thread-safe.
class BenchmarkRunner {
 public:
  // Runs `step` with the device to itself, or says why the benchmark must stop.
  using Slice = std::function<absl::Status(const std::function<absl::Status()>& step)>;

  static absl::StatusOr<BenchmarkRunner> Create(Device& device, Slice slice, int64_t max_bytes);

  // Checks the output before it times anything. A case that does not fit in `max_bytes` or in the
  // device's free memory is kResourceExhausted.
  absl::StatusOr<BenchmarkResult> Run(const BenchmarkCase& spec);

 private:
  class Buffers;

  BenchmarkRunner(Device& device, Slice slice, int64_t max_bytes, CrossCheck check,
                  std::unique_ptr<Stream> stream);

  absl::Status Prepare(const Buffers& buffers);
  absl::StatusOr<double> TimeOnce(Replay& replay);
  absl::StatusOr<std::unique_ptr<Replay>> BestTraffic(const Buffers& buffers, int launches,
                                                      bool graph);

  Device* device_;
  Slice slice_;
  int64_t max_bytes_;
  CrossCheck check_;
  std::unique_ptr<Stream> stream_;
};

// What a traffic-only copy reaches on buffers far larger than the cache.
absl::StatusOr<double> MeasureBandwidth(Device& device);

}  // namespace quantd
