// A device for tests. It computes on the CPU but presents itself as a GPU, so that work takes the
// staged path, and it can be held still, made to fail, and given memory to import.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "kernels/device.h"

namespace quantd {

class TestDevice final : public Device {
 public:
  explicit TestDevice(std::string id = "GPU-test");

  // Launches of at least `bytes` wait until Resume.
  void Hold(int64_t bytes = 0);
  void Resume();
  int held() const { return held_; }

  // The number of tasks in each launch so far.
  std::vector<size_t> launches();

  // Every launch from now on fails so.
  void FailLaunches(absl::Status status);
  // These must be set before the device is used.
  int64_t largest_allocation = INT64_MAX;
  // Spoils a byte of each quantize, unless conversions are in software.
  bool faulty_conversions = false;
  // Spoils what the launches that it chooses write, however elements are converted.
  std::function<bool(const Launch&)> spoils;
  // What it returns, if not ok, fails the launch.
  std::function<absl::Status()> before_launch;
  // If set, a benchmark's clock reads this for each launch, give or take 1%.
  std::optional<double> launch_seconds;
  // If set, launches run one at a time in their order of arrival, and take real time at this rate.
  std::optional<double> bytes_per_second;
  int other_processes = 0;
  std::vector<std::string> throttle_reasons;
  Readings readings;
  std::optional<int64_t> free_bytes;

  // Zeroed memory that Import finds under `handle`.
  uint8_t* Export(const std::string& handle, int64_t bytes);
  int open_imports() const { return open_imports_; }
  int64_t staging_bytes() const { return staging_bytes_; }

  const DeviceInfo& info() const override { return info_; }
  DeviceState State() override {
    return {.free_bytes = free_bytes.value_or(cpu_->State().free_bytes),
            .throttle_reasons = throttle_reasons,
            .other_processes = other_processes,
            .readings = readings};
  }
  absl::StatusOr<Memory> Allocate(int64_t bytes) override;
  absl::StatusOr<Memory> AllocateStaging(int64_t bytes) override;
  absl::StatusOr<Memory> Import(std::string_view handle) override;
  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override;
  void UseSoftwareConversions() override { faulty_conversions = false; }
  void Abandon(const absl::Status& why) override;

 private:
  class TestStream;
  absl::Status Admit(const Launch& launch);
  // Returns when the launch's turn is over, with the seconds that it lasted.
  double TakeTurn(const Launch& launch);

  std::unique_ptr<Device> cpu_;
  DeviceInfo info_;
  Mutex mutex_;
  CondVar resumed_;
  int64_t hold_from_ ABSL_GUARDED_BY(mutex_) = INT64_MAX;
  std::chrono::steady_clock::time_point free_at_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::vector<size_t> launches_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::vector<uint8_t>, std::less<>> exports_ ABSL_GUARDED_BY(mutex_);
  std::atomic<int> held_ = 0, open_imports_ = 0;
  std::atomic<int64_t> staging_bytes_ = 0;
};

// Whether `condition` comes true within half a minute.
inline bool Eventually(const std::function<bool()>& condition) {
  for (int i = 0; i < 30000 && !condition(); ++i)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return condition();
}

}  // namespace quantd
