#include "server/benchmark/runner.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"
#include "kernels/launch_list.h"
#include "server/benchmark/input.h"

namespace quantd {
namespace {

// More would make the smallest shapes slow to set up. They stay in the cache, and say so.
constexpr int64_t kMaxCopies = 256;
// A sample this long hides the cost of starting a graph, and the resolution of events.
constexpr double kSampleSeconds = 2e-3;
constexpr int64_t kMaxLaunchesPerSample = 512;
constexpr int kSamplesPerReading = 10;

bool IsCopy(const Cast& cast) { return cast.kernel.op == Op::kTraffic; }

int64_t BytesOf(const Cast& cast, bool written) {
  if (IsCopy(cast)) return cast.ExtentOf(kValues).bytes();
  int64_t bytes = 0;
  for (const Part part : kParts)
    bytes += cast.Writes(part) == written ? cast.ExtentOf(part).bytes() : 0;
  return bytes;
}

// Limits and counts of errors are the latest.
void KeepWorst(DeviceState now, DeviceState& kept) {
  for (const auto clock : {&Readings::sm_clock_mhz, &Readings::memory_clock_mhz}) {
    if (kept.readings.*clock)
      now.readings.*clock = std::min(now.readings.*clock, kept.readings.*clock);
  }
  now.readings.temperature_celsius =
      std::max(now.readings.temperature_celsius, kept.readings.temperature_celsius);
  now.other_processes = std::max(now.other_processes, kept.other_processes);
  for (const std::string& reason : kept.throttle_reasons) {
    if (std::ranges::count(now.throttle_reasons, reason) == 0)
      now.throttle_reasons.push_back(reason);
  }
  kept = std::move(now);
}

}  // namespace

// Copies of a case's tensors, which the launches take in turn.
class BenchmarkRunner::Buffers {
 public:
  Buffers(const BenchmarkCase& spec, int64_t cache_bytes) : casts(spec.casts) {
    for (const Cast& cast : casts) {
      offsets_.push_back(stride_);
      stride_ += IsCopy(cast) ? 2 * RoundUp<int64_t>(BytesOf(cast, false), 256) : cast.DenseBytes();
      read += BytesOf(cast, false);
      written += BytesOf(cast, true);
    }
    // The inputs of several tensors lie between their outputs, so the traffic-only kernel needs an
    // output of its own. It also needs room to align it.
    if (casts.size() > 1) spare_ = std::exchange(stride_, stride_ + RoundUp<int64_t>(written, 256));
    stride_ += 1024;
    copies =
        spec.rotate ? std::min(CeilDiv(3 * cache_bytes, std::max(read, written)), kMaxCopies) : 1;
  }

  int64_t tensor_bytes() const { return copies * stride_; }
  int64_t results_bytes() const { return copies * std::ssize(casts) * int64_t{sizeof(TaskResult)}; }

  PerPart<Plane> Planes(int64_t copy, size_t tensor) const {
    return casts[tensor].DensePlanes(Base(copy) + offsets_[tensor]);
  }
  TaskResult* Result(int64_t copy, size_t tensor) const {
    return reinterpret_cast<TaskResult*>(memory.data() + tensor_bytes()) + copy * casts.size() +
           tensor;
  }

  std::vector<Launch> Casts(int64_t count) const {
    if (IsCopy(casts[0])) return Traffic(count, 1);
    std::vector<Launch> launches;
    for (int64_t i = 0; i < count; ++i) {
      LaunchList list;
      for (size_t t = 0; t < casts.size(); ++t)
        list.Add(casts[t], Planes(i % copies, t), Result(i % copies, t));
      launches.insert(launches.end(), list.launches().begin(), list.launches().end());
    }
    return launches;
  }

  // These write over the casts' buffers, so they come after the check. They leave the inputs as
  // they are, because the bits that a kernel moves can affect its speed.
  std::vector<Launch> Traffic(int64_t count, int variant) const {
    const Kernel kernel{.op = Op::kTraffic, .traffic_variant = static_cast<uint8_t>(variant)};
    std::vector<Launch> launches;
    for (int64_t i = 0; i < count; ++i) {
      uint8_t* from = Base(i % copies);
      // Each of a fused cast's inputs, up to three, is aligned.
      uint8_t* to =
          from + RoundUp<int64_t>(read, 256) + (casts[0].kernel.fused == FusedOp::kNone ? 0 : 512);
      if (casts[0].Writes(kValues)) from = (to = from) + RoundUp<int64_t>(written, 256);
      if (spare_ != 0) from = Base(i % copies), to = from + spare_;
      if (casts[0].NeedsAmaxPass()) launches.push_back({kernel, {TrafficTask(from, read, to, 0)}});
      launches.push_back({kernel, {TrafficTask(from, read, to, written)}});
    }
    return launches;
  }

  const std::vector<Cast>& casts;
  int64_t read = 0, written = 0, copies = 1;
  Memory memory;

 private:
  uint8_t* Base(int64_t copy) const { return memory.data() + copy * stride_; }

  std::vector<int64_t> offsets_;
  int64_t stride_ = 0, spare_ = 0;
};

BenchmarkRunner::BenchmarkRunner(Device& device, Slice slice, int64_t max_bytes, CrossCheck check,
                                 std::unique_ptr<Stream> stream)
    : device_(&device),
      slice_(std::move(slice)),
      max_bytes_(max_bytes),
      check_(std::move(check)),
      stream_(std::move(stream)) {}

absl::StatusOr<BenchmarkRunner> BenchmarkRunner::Create(Device& device, Slice slice,
                                                        int64_t max_bytes) {
  QD_ASSIGN_OR_RETURN(CrossCheck check, CrossCheck::Create(device));
  QD_ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, device.NewStream());
  return BenchmarkRunner(device, std::move(slice), max_bytes, std::move(check), std::move(stream));
}

// Fills every buffer, outputs too, so that a byte that the kernel leaves out is seen.
absl::Status BenchmarkRunner::Prepare(const Buffers& buffers) {
  const Kernel& kernel = buffers.casts[0].kernel;
  QD_RETURN_IF_ERROR(
      FillWithNormal(*stream_, kernel.dtype, buffers.memory.data(), buffers.tensor_bytes()));
  std::vector<uint8_t> zeros(buffers.results_bytes());
  QD_RETURN_IF_ERROR(
      stream_->CopyBytes(buffers.Result(0, 0), zeros.data(), buffers.results_bytes()));
  LaunchList codes;
  for (int64_t copy = 0; kernel.op == Op::kDequantize && copy < buffers.copies; ++copy) {
    for (size_t t = 0; t < buffers.casts.size(); ++t) {
      Cast there = buffers.casts[t];
      there.kernel.op = Op::kQuantize;
      if (there.NeedsAmaxPass()) there.options.amax = kBenchmarkAmax;
      codes.Add(there, buffers.Planes(copy, t), buffers.Result(copy, t));
    }
  }
  QD_RETURN_IF_ERROR(codes.Enqueue(*stream_));
  return stream_->Finish().status();
}

absl::StatusOr<double> BenchmarkRunner::TimeOnce(Replay& replay) {
  absl::StatusOr<double> seconds;
  QD_RETURN_IF_ERROR(slice_([&] { return (seconds = replay.Run()).status(); }));
  return seconds;
}

absl::StatusOr<std::unique_ptr<Replay>> BenchmarkRunner::BestTraffic(const Buffers& buffers,
                                                                     int launches, bool graph) {
  std::unique_ptr<Replay> best;
  double least = 0;
  for (int variant = 0; variant < (device_->info().is_gpu ? kTrafficVariants : 1); ++variant) {
    QD_ASSIGN_OR_RETURN(std::unique_ptr<Replay> replay,
                        stream_->Record(buffers.Traffic(launches, variant), graph));
    QD_RETURN_IF_ERROR(TimeOnce(*replay).status());
    QD_ASSIGN_OR_RETURN(const double seconds, TimeOnce(*replay));
    if (best == nullptr || seconds < least) best = std::move(replay), least = seconds;
  }
  return best;
}

absl::StatusOr<BenchmarkResult> BenchmarkRunner::Run(const BenchmarkCase& spec) {
  Buffers buffers(spec, device_->info().cache_bytes);
  const int64_t needed = buffers.tensor_bytes() + buffers.results_bytes();
  // Half of a host's memory is left to everything else on it.
  const int64_t room =
      std::min(max_bytes_, device_->State().free_bytes / (device_->info().is_gpu ? 1 : 2));
  if (needed > room) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "needs ", needed >> 20, " MiB, and a benchmark on ", device_->info().id, " may take ",
        room >> 20, room == max_bytes_ ? " (--max-benchmark-bytes)" : " of what is free"));
  }
  QD_ASSIGN_OR_RETURN(buffers.memory, device_->Allocate(needed));
  QD_RETURN_IF_ERROR(slice_([&] { return Prepare(buffers); }));

  QD_ASSIGN_OR_RETURN(std::unique_ptr<Replay> casts,
                      stream_->Record(buffers.Casts(buffers.copies), spec.graph));
  QD_RETURN_IF_ERROR(TimeOnce(*casts).status());
  for (size_t t = 0; t < spec.casts.size() && !IsCopy(spec.casts[t]); ++t) {
    QD_RETURN_IF_ERROR(About(
        "wrong output", check_.Compare(spec.casts[t], buffers.Planes(0, t), buffers.Result(0, t))));
  }
  QD_ASSIGN_OR_RETURN(const double round_seconds, TimeOnce(*casts));
  const int64_t wanted =
      std::clamp<int64_t>(static_cast<int64_t>(kSampleSeconds / std::max(round_seconds, 1e-6) *
                                               static_cast<double>(buffers.copies)),
                          1, kMaxLaunchesPerSample);
  BenchmarkResult result{.bytes = buffers.read + buffers.written,
                         .launches_per_sample = static_cast<int>(RoundUp(wanted, buffers.copies))};
  result.footprint = result.bytes * buffers.copies;
  QD_ASSIGN_OR_RETURN(result.mse, RoundTripError(spec.casts[0]));

  QD_ASSIGN_OR_RETURN(casts,
                      stream_->Record(buffers.Casts(result.launches_per_sample), spec.graph));
  QD_RETURN_IF_ERROR(TimeOnce(*casts).status());
  QD_ASSIGN_OR_RETURN(const std::unique_ptr<Replay> traffic,
                      BestTraffic(buffers, result.launches_per_sample, spec.graph));
  // The two alternate, so that a drift in the clocks touches both.
  for (int sample = 0; sample < spec.samples; ++sample) {
    QD_ASSIGN_OR_RETURN(const double cast_seconds, TimeOnce(*casts));
    QD_ASSIGN_OR_RETURN(const double traffic_seconds, TimeOnce(*traffic));
    result.seconds.push_back(cast_seconds / result.launches_per_sample);
    result.traffic_seconds.push_back(traffic_seconds / result.launches_per_sample);
    // A throttle that comes with the load is gone soon after it.
    if (sample % kSamplesPerReading == 0 || sample == spec.samples - 1)
      KeepWorst(device_->State(), result.state);
  }
  return result;
}

absl::StatusOr<double> MeasureBandwidth(Device& device) {
  const int64_t bytes =
      RoundUp<int64_t>(device.info().cache_bytes * (device.info().is_gpu ? 4 : 1), 256);
  QD_ASSIGN_OR_RETURN(const Memory memory, device.Allocate(2 * bytes));
  QD_ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, device.NewStream());
  const auto copy = [&](int64_t from, int64_t to, int64_t read) {
    return Launch{{.op = Op::kTraffic, .traffic_variant = 1},
                  {TrafficTask(memory.data() + from, read, memory.data() + to, bytes)}};
  };
  QD_RETURN_IF_ERROR(stream->Enqueue(copy(bytes, 0, 0)));
  for (int i = 0; i < 4; ++i) QD_RETURN_IF_ERROR(stream->Enqueue(copy(0, bytes, bytes)));
  QD_ASSIGN_OR_RETURN(const std::vector<double> seconds, stream->Finish());
  return 2.0 * static_cast<double>(bytes) / *std::min_element(seconds.begin() + 1, seconds.end());
}

}  // namespace quantd
