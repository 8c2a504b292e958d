// The daemon without its network: devices, their schedulers, and what they share.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "server/engine/budget.h"
#include "server/engine/courtesy.h"
#include "server/engine/data_roots.h"
#include "server/engine/devices.h"
#include "server/engine/limits.h"
#include "server/engine/metrics.h"
#include "server/engine/regions.h"
#include "server/engine/scheduler.h"

namespace quantd {

// Thread-safe.
class Engine {
 public:
  Engine(DeviceSet devices, DataRoots roots, const Limits& limits);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  // No request may be in progress.
  ~Engine();

  const Limits& limits() const { return limits_; }
  // What each device may retain.
  int64_t retained_bytes() const;
  const DeviceSet& devices() const { return devices_; }
  const DataRoots& roots() const { return roots_; }
  RegionTable& regions() { return regions_; }
  Budget& budget() { return budget_; }
  Metrics& metrics() { return metrics_; }
  Metrics::OfDevice& metrics(size_t device) { return *device_metrics_[device]; }
  Scheduler& scheduler(size_t device) { return *schedulers_[device]; }

  // kUnavailable if the device is lost. An empty `id` finds the first that is not.
  absl::StatusOr<size_t> FindDevice(std::string_view id) const;
  // Why a device of `devices()` has been lost. Ok if it serves.
  absl::Status LossOf(size_t device) const { return schedulers_[device]->loss(); }

  // `notify` is called once, from any thread, when the last device is lost, or now if it has been.
  // Replacing it waits for a call that is in progress.
  void WhenNoDeviceIsLeft(std::function<void(const absl::Status&)> notify);

  // Gives each item that has no device to the least loaded of those that serve, and queues them
  // all. Such an item moves to another if its own is lost.
  void Submit(Request& request);
  // The most memory that it will hold at once.
  int64_t HeldBy(const Request& request) const;

 private:
  void Spread(Request& request);
  // A lost device's is the largest.
  std::vector<int64_t> Loads() const;
  bool HandOver(Request& request, Item& item);
  void OnLost(size_t device, const absl::Status& why);

  const Limits limits_;
  const DeviceSet devices_;
  const DataRoots roots_;
  Metrics metrics_;
  RegionTable regions_;
  Budget budget_;
  PinnedAllowance pinned_;
  Courtesy courtesy_;
  std::atomic<size_t> turn_ = 0;
  Mutex mutex_;
  size_t losses_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status last_loss_ ABSL_GUARDED_BY(mutex_);
  std::function<void(const absl::Status&)> notify_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<Metrics::OfDevice>> device_metrics_;
  std::vector<std::unique_ptr<Scheduler>> schedulers_;
};

}  // namespace quantd
