#include "server/engine/metrics.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/version.h"
#include "kernels/names.h"

namespace quantd {
namespace {

// A launch's weight in the recent rate falls by e in this time.
constexpr double kRecentSeconds = 15;

const prometheus::Histogram::BucketBoundaries& SecondsBuckets() {
  static const prometheus::Histogram::BucketBoundaries buckets = {
      5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30};
  return buckets;
}

// A small launch is all latency, and a medium one is helped by the cache or hurt by its ramp.
std::string_view SizeClass(int64_t bytes) {
  if (bytes >= int64_t{128} << 20) return "large";
  return bytes >= 4 << 20 ? "medium" : "small";
}

}  // namespace

Metrics::Counters& Metrics::Counter(const std::string& name, const std::string& help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(*registry_);
}

Metrics::Gauges& Metrics::Gauge(const std::string& name, const std::string& help) {
  return prometheus::BuildGauge().Name(name).Help(help).Register(*registry_);
}

Metrics::Histograms& Metrics::Histogram(const std::string& name, const std::string& help) {
  return prometheus::BuildHistogram().Name(name).Help(help).Register(*registry_);
}

Metrics::Metrics(int64_t budget_bytes)
    : registry_(std::make_shared<prometheus::Registry>()),
      requests_(Counter("quantd_requests_total", "Calls, by RPC and status code.")),
      failed_items_(
          Counter("quantd_failed_items_total", "Items that failed within calls that did not.")),
      durations_(Histogram("quantd_request_duration_seconds", "From a call's arrival to its end.")),
      memory_(Gauge("quantd_memory_used_bytes", "The budget that calls in progress hold.").Add({})),
      regions_(Gauge("quantd_ipc_regions", "CUDA IPC regions that are mapped.").Add({})),
      region_bytes_(Gauge("quantd_ipc_region_bytes", "The size of the mapped regions.").Add({})) {
  Gauge("quantd_memory_budget_bytes", "The most that calls in progress may hold.")
      .Add({})
      .Set(static_cast<double>(budget_bytes));
  Gauge("quantd_build_info", "Always 1; the label gives the version.")
      .Add({{"version", kVersion}})
      .Set(1);
  Counters& transfers =
      Counter("quantd_transfer_bytes_total", "Tensor bytes taken from and given to clients.");
  for (size_t i = 0; const char* transport : {"message", "ipc", "file"}) {
    transfers_[i++] = {&transfers.Add({{"transport", transport}, {"direction", "in"}}),
                       &transfers.Add({{"transport", transport}, {"direction", "out"}})};
  }
  // A rate would miss the first calls of a series that only appeared with them.
  for (const char* rpc : {"Quantize", "Dequantize", "Amax"})
    durations_.Add({{"rpc", rpc}}, SecondsBuckets());
  for (const char* rpc : {"GetInfo", "Quantize", "Dequantize", "Amax", "Lease", "Benchmark",
                          "Probe", "SubmitJob", "GetJob", "ListJobs", "WatchJob", "CancelJob"})
    requests_.Add({{"rpc", rpc}, {"code", "OK"}});
}

void Metrics::RecordCall(std::string_view rpc, absl::StatusCode code, double seconds) {
  requests_.Add({{"rpc", std::string(rpc)}, {"code", absl::StatusCodeToString(code)}}).Increment();
  durations_.Add({{"rpc", std::string(rpc)}}, SecondsBuckets()).Observe(seconds);
}

void Metrics::RecordFailedItem(std::string_view rpc, absl::StatusCode code) {
  failed_items_.Add({{"rpc", std::string(rpc)}, {"code", absl::StatusCodeToString(code)}})
      .Increment();
}

void Metrics::RecordTransfer(Transport transport, bool out, int64_t bytes) {
  transfers_[static_cast<size_t>(transport)][out ? 1 : 0]->Increment(static_cast<double>(bytes));
}

void Metrics::ChangeRegions(int count, int64_t bytes) {
  regions_.Increment(count);
  region_bytes_.Increment(static_cast<double>(bytes));
}

void Metrics::SetHealth(const DeviceInfo& device, bool healthy) {
  Gauge("quantd_device_info", "Always 1; the labels describe the device.")
      .Add({{"device", device.id}, {"model", device.model}, {"driver", device.driver}})
      .Set(1);
  Gauge("quantd_device_healthy", "1 while the device serves, and 0 once it is lost.")
      .Add({{"device", device.id}})
      .Set(healthy ? 1 : 0);
}

Metrics::OfDevice::OfDevice(Metrics& metrics, const DeviceInfo& info, double peak, double measured)
    : metrics_(metrics),
      id_(info.id),
      peak_(peak),
      queue_depth_(metrics.Gauge("quantd_queue_depth", "Items that wait for the device.")
                       .Add({{"device", id_}})),
      queue_wait_(
          metrics.Histogram("quantd_queue_wait_seconds", "How long a batch's first item waited.")
              .Add({{"device", id_}}, SecondsBuckets())),
      batch_items_(metrics.Histogram("quantd_batch_items", "Items in a batch.")
                       .Add({{"device", id_}}, prometheus::Histogram::BucketBoundaries{
                                                   1, 2, 4, 8, 16, 32, 64, 256, 1024})) {
  metrics.SetHealth(info, true);
  metrics
      .Gauge("quantd_device_peak_bytes_per_second",
             "Memory clock times bus width; measured on a CPU.")
      .Add({{"device", id_}})
      .Set(peak);
  metrics
      .Gauge("quantd_device_measured_bytes_per_second",
             "What a traffic-only kernel reached at start.")
      .Add({{"device", id_}})
      .Set(measured);
}

prometheus::Labels Metrics::OfDevice::LabelsOf(const Kernel& kernel, int64_t launch_bytes) const {
  const bool has_format = kernel.op == Op::kQuantize || kernel.op == Op::kDequantize;
  return {{"device", id_},
          {"op", absl::StrCat(
                     kernel.calibrated ? "calibrated-" : "", kernel.hadamard ? "hadamard-" : "",
                     kernel.fused == FusedOp::kNone ? "" : absl::StrCat(NameOf(kernel.fused), "-"),
                     NameOf(kernel.op))},
          {"format", has_format ? NameOf(kernel.format) : "none"},
          {"size", std::string(SizeClass(launch_bytes))}};
}

Metrics::OfDevice::KernelSeries Metrics::OfDevice::NewSeries(const prometheus::Labels& labels) {
  return {
      &metrics_.Counter("quantd_kernel_bytes_total", "Bytes that kernels had to read and write.")
           .Add(labels),
      &metrics_.Counter("quantd_kernel_seconds_total", "Device time of kernels.").Add(labels),
      &metrics_.Counter("quantd_kernel_launches_total", "Kernel launches.").Add(labels),
      &metrics_
           .Gauge("quantd_kernel_throughput_bytes_per_second",
                  "Bytes over device time, of recent launches.")
           .Add(labels),
      &metrics_
           .Gauge("quantd_kernel_roofline_ratio", "The recent throughput over the device's peak.")
           .Add(labels)};
}

void Metrics::OfDevice::RecordKernel(const Kernel& kernel, Source source, int64_t launches,
                                     int64_t bytes, double seconds) {
  const auto now = std::chrono::steady_clock::now();
  const MutexLock lock(mutex_);
  const auto [entry, fresh] = kernels_.try_emplace(
      {kernel.op, kernel.fused, kernel.calibrated, kernel.hadamard, kernel.format.index,
       kernel.format.rule, source, SizeClass(bytes / launches)});
  KernelSeries& series = entry->second;
  if (fresh) {
    prometheus::Labels labels = LabelsOf(kernel, bytes / launches);
    labels["source"] = source == Source::kRequest ? "request" : "benchmark";
    series = NewSeries(labels);
  }
  series.bytes->Increment(static_cast<double>(bytes));
  series.seconds->Increment(seconds);
  series.launches->Increment(static_cast<double>(launches));
  const double kept =
      std::exp(-std::chrono::duration<double>(now - std::exchange(series.last, now)).count() /
               kRecentSeconds);
  series.recent_bytes = series.recent_bytes * kept + static_cast<double>(bytes);
  series.recent_seconds = series.recent_seconds * kept + seconds;
  if (series.recent_seconds <= 0) return;
  series.throughput->Set(series.recent_bytes / series.recent_seconds);
  series.roofline->Set(series.recent_bytes / series.recent_seconds / peak_);
}

void Metrics::OfDevice::RecordBenchmark(const Kernel& kernel, int64_t bytes, double seconds) {
  const prometheus::Labels labels = LabelsOf(kernel, bytes);
  metrics_.Gauge("quantd_last_benchmark_bytes_per_second", "The throughput of the last benchmark.")
      .Add(labels)
      .Set(static_cast<double>(bytes) / seconds);
  metrics_.Gauge("quantd_last_benchmark_timestamp_seconds", "When the last benchmark ended.")
      .Add(labels)
      .SetToCurrentTime();
}

void Metrics::OfDevice::RecordBatch(int items, double waited_seconds) {
  batch_items_.Observe(items);
  queue_wait_.Observe(waited_seconds);
}

}  // namespace quantd
