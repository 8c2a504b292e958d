// The interface of a back end.
//
// Errors: kResourceExhausted means that memory ran out, and nothing else is harmed. kDataLoss
// means that the device is lost to this process, and every later call on it will fail.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/task.h"

namespace quantd {

inline bool IsDeviceLost(const absl::Status& status) { return absl::IsDataLoss(status); }

struct DeviceInfo {
  // "GPU-" and the UUID, "MIG-" and that of a MIG instance, "cpu", or "cpu-N" when there are
  // several.
  std::string id;
  std::string model;
  // The NVIDIA driver's version, or the CPU's instruction set.
  std::string driver;
  // A CPU device's kernels can use any host pointer.
  bool is_gpu = false;
  // As 90 for 9.0.
  int compute_capability = 0;
  int64_t memory_bytes = 0;
  // The last cache before memory.
  int64_t cache_bytes = 0;
  // Memory clock times bus width. Zero when unknown, as on a CPU.
  double peak_bytes_per_second = 0;
};

// What NVML says of a GPU, as far as it does. Readings in quantd.proto has each one's meaning.
struct Readings {
  std::optional<int64_t> sm_clock_mhz, max_sm_clock_mhz, memory_clock_mhz, max_memory_clock_mhz;
  std::optional<int64_t> power_limit_watts, default_power_limit_watts, temperature_celsius;
  std::optional<int64_t> corrected_ecc_errors, uncorrected_ecc_errors;
  std::optional<int64_t> link_width, max_link_width;
};

// What a device is doing at the moment.
struct DeviceState {
  int64_t free_bytes = 0;
  // Why its clocks are held down, if they are.
  std::vector<std::string> throttle_reasons;
  // Processes besides this one that have a context on it.
  int other_processes = 0;
  Readings readings;
};

// Bytes that are given back when the last copy of this is destroyed, from any thread.
struct Memory {
  std::shared_ptr<uint8_t> bytes;
  int64_t size = 0;

  uint8_t* data() const { return bytes.get(); }
};

// One kernel over any number of tasks, of any shapes.
struct Launch {
  Kernel kernel;
  std::vector<Task> tasks;
  // What the tasks must read and write, for the caller's own accounts.
  int64_t bytes = 0;
  // Takes the form of the kernel that a large tensor would, so that a small one can check it.
  bool as_if_large = false;
};

// Launches that are ready to run again and again. Must not outlive its stream.
class Replay {
 public:
  virtual ~Replay() = default;
  // Runs them all once, and returns the device's seconds.
  virtual absl::StatusOr<double> Run() = 0;
};

// An ordered queue of work, for one thread at a time. Streams run side by side.
class Stream {
 public:
  virtual ~Stream() = default;
  // Either side may be host or device memory. Both must stay valid until Finish.
  virtual absl::Status Copy(Plane to, Plane from, Extent extent) = 0;
  absl::Status CopyBytes(void* to, void* from, int64_t bytes) {
    return Copy({static_cast<uint8_t*>(to), bytes}, {static_cast<uint8_t*>(from), bytes},
                {1, bytes});
  }
  virtual absl::Status Enqueue(const Launch& launch) = 0;
  // Waits for everything, and returns the device's seconds for each launch since the last call.
  virtual absl::StatusOr<std::vector<double>> Finish() = 0;
  // With `as_graph`, the launches replay with no gaps from the host between them.
  virtual absl::StatusOr<std::unique_ptr<Replay>> Record(std::span<const Launch> launches,
                                                         bool as_graph) = 0;
};

// Thread-safe. Must outlive its streams and memory.
class Device {
 public:
  virtual ~Device() = default;
  virtual const DeviceInfo& info() const = 0;
  virtual DeviceState State() = 0;
  // Memory for kernels, aligned to 256 bytes and not cleared.
  virtual absl::StatusOr<Memory> Allocate(int64_t bytes) = 0;
  // Host memory that copies to and from the device at full speed.
  virtual absl::StatusOr<Memory> AllocateStaging(int64_t bytes) = 0;
  // Maps the whole allocation that another process's handle names. The size is measured.
  virtual absl::StatusOr<Memory> Import(std::string_view handle) = 0;
  virtual absl::StatusOr<std::unique_ptr<Stream>> NewStream() = 0;
  // From now on, converts elements in software. The bytes are meant to be the same.
  virtual void UseSoftwareConversions() = 0;

  // Makes the caller's own pages as fast as staging memory. The result keeps them.
  virtual absl::StatusOr<Memory> Pin(Memory host) { return host; }
  // Gives the device up: the calls that wait for it, and all later ones, fail with `why`. CUDA
  // cannot do that to a kernel of its own process, where this does nothing.
  virtual void Abandon(const absl::Status& /*why*/) {}
  // `notify` is called, from any thread, if the device is lost while nothing uses it. Replacing it
  // waits for a call that is in progress.
  virtual void WhenLost(const std::function<void(const absl::Status&)>& /*notify*/) {}
};

}  // namespace quantd
