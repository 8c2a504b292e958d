// Everything that /metrics shows. No label takes a value that a client chooses freely, so the
// number of series is bounded. docs/operations.md describes each metric.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "kernels/device.h"
#include "prometheus/counter.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"

namespace quantd {

enum class Source : uint8_t { kRequest, kBenchmark };
enum class Transport : uint8_t { kMessage, kIpc, kFile };

// Thread-safe.
class Metrics {
 public:
  class OfDevice;

  explicit Metrics(int64_t budget_bytes);

  const std::shared_ptr<prometheus::Registry>& registry() const { return registry_; }

  void RecordCall(std::string_view rpc, absl::StatusCode code, double seconds);
  void RecordFailedItem(std::string_view rpc, absl::StatusCode code);
  void RecordTransfer(Transport transport, bool out, int64_t bytes);
  void ChangeMemory(int64_t bytes) { memory_.Increment(static_cast<double>(bytes)); }
  void ChangeRegions(int count, int64_t bytes);
  void SetHealth(const DeviceInfo& device, bool healthy);

 private:
  using Counters = prometheus::Family<prometheus::Counter>;
  using Gauges = prometheus::Family<prometheus::Gauge>;
  using Histograms = prometheus::Family<prometheus::Histogram>;

  // Each gives the same family when it is asked again.
  Counters& Counter(const std::string& name, const std::string& help);
  Gauges& Gauge(const std::string& name, const std::string& help);
  Histograms& Histogram(const std::string& name, const std::string& help);

  const std::shared_ptr<prometheus::Registry> registry_;
  Counters& requests_;
  Counters& failed_items_;
  Histograms& durations_;
  prometheus::Gauge& memory_;
  prometheus::Gauge& regions_;
  prometheus::Gauge& region_bytes_;
  std::array<std::array<prometheus::Counter*, 2>, 3> transfers_{};
};

// Thread-safe.
class Metrics::OfDevice {
 public:
  OfDevice(Metrics& metrics, const DeviceInfo& info, double peak, double measured);

  // `bytes` and `seconds` are the totals of `launches` launches.
  void RecordKernel(const Kernel& kernel, Source source, int64_t launches, int64_t bytes,
                    double seconds);
  // The median of a benchmark's case.
  void RecordBenchmark(const Kernel& kernel, int64_t bytes, double seconds);
  void RecordBatch(int items, double waited_seconds);
  void ChangeQueueDepth(int items) { queue_depth_.Increment(items); }

 private:
  struct KernelSeries {
    prometheus::Counter *bytes, *seconds, *launches;
    prometheus::Gauge *throughput, *roofline;
    double recent_bytes = 0, recent_seconds = 0;
    std::chrono::steady_clock::time_point last;
  };

  prometheus::Labels LabelsOf(const Kernel& kernel, int64_t launch_bytes) const;
  KernelSeries NewSeries(const prometheus::Labels& labels);

  Metrics& metrics_;
  const std::string id_;
  const double peak_;
  prometheus::Gauge& queue_depth_;
  prometheus::Histogram& queue_wait_;
  prometheus::Histogram& batch_items_;
  Mutex mutex_;
  std::map<std::tuple<Op, FusedOp, bool, bool, uint8_t, Rule, Source, std::string_view>,
           KernelSeries>
      kernels_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd
