// Runs a batch of items on one stream: copy in, launch, copy out.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "server/engine/data_roots.h"
#include "server/engine/factors.h"
#include "server/engine/retained_memory.h"
#include "server/engine/work.h"

namespace quantd {

// A batch that stages no more than this goes through memory that is pinned once and kept,
// while the allowance lasts.
inline constexpr int64_t kStagingBytes = int64_t{16} << 20;

// The pinned memory that all of a daemon's executors may keep. Thread-safe.
class PinnedAllowance {
 public:
  explicit PinnedAllowance(int64_t bytes) : left_(bytes) {}

  // Takes nothing if there is not that much.
  bool Take(int64_t bytes);
  void GiveBack(int64_t bytes) { left_ += bytes; }

 private:
  std::atomic<int64_t> left_;
};

// For one thread at a time. A device has several, which is how its copies and kernels overlap.
class Executor {
 public:
  struct Observer {
    std::function<void(const Launch&, double seconds)> launched;
    // A buffer's bytes have been read or written.
    std::function<void(const Buffer&)> moved;
    // What it returns is held for as long as the device is waited for.
    std::function<std::shared_ptr<void>()> watch;
    // Runs the reading or the writing of a GPU's batch that has files.
    std::function<void(const std::function<void()>&)> copy_files = [](const auto& copy) { copy(); };
  };

  struct Timing {
    Kernel kernel;
    int64_t bytes;
    double seconds;
  };

  Executor(Device& device, const DataRoots& roots, PinnedAllowance& pinned,
           RetainedMemory& retained, FactorCache& factors, Observer observer)
      : device_(device),
        roots_(roots),
        pinned_(pinned),
        retained_(retained),
        factors_(factors),
        observer_(std::move(observer)) {}
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor() { pinned_.GiveBack(allowed_); }

  // Gives each item its status and result. Returns the device's failure, if it had one.
  absl::Status Run(std::span<Item* const> items);
  // Those of the launches since the last call.
  std::vector<Timing> TakeTimings() { return std::exchange(timings_, {}); }

 private:
  class Layout;

  absl::Status CheckCalibrated(DType dtype);
  absl::Status PlaceFactors(Item& item);
  absl::Status RunTogether(std::span<Item* const> items);
  absl::Status CopyIn(std::span<Item* const> items, const Layout& layout, uint8_t* host,
                      uint8_t* device);
  absl::Status RunOnDevice(std::span<Item* const> items, const Layout& layout, uint8_t* host,
                           uint8_t* device);
  absl::StatusOr<Memory> HostMemory(int64_t bytes);
  absl::StatusOr<Memory> DeviceMemory(int64_t bytes);

  Device& device_;
  const DataRoots& roots_;
  PinnedAllowance& pinned_;
  // What this has taken of that.
  int64_t allowed_ = 0;
  RetainedMemory& retained_;
  FactorCache& factors_;
  const Observer observer_;
  std::unique_ptr<Stream> stream_;
  Memory staging_, arena_;
  std::vector<Timing> timings_;
  // The types whose calibrated kernels have passed their check.
  std::set<DType> checked_;
};

}  // namespace quantd
