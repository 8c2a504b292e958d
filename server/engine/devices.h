// Chooses the devices to serve from, and proves each before it serves.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device.h"

namespace quantd {

struct ReadyDevice {
  std::unique_ptr<Device> device;
  double measured_bytes_per_second = 0;
  bool software_conversions = false;

  const DeviceInfo& info() const { return device->info(); }
  double peak_bytes_per_second() const {
    return info().peak_bytes_per_second > 0 ? info().peak_bytes_per_second
                                            : measured_bytes_per_second;
  }
};

struct FailedDevice {
  DeviceInfo info;
  absl::Status why;
};

struct DeviceSet {
  std::vector<ReadyDevice> devices;
  // Those that did not pass their check.
  std::vector<FailedDevice> failed;
  // Why no GPU serves, if one was looked for.
  std::string cpu_reason;
};

struct FoundDevices {
  // None has been used, so no GPU has a context.
  std::vector<std::unique_ptr<Device>> devices;
  std::string cpu_reason;
};

// `choice` is "auto" (every GPU, or the CPU if there is none), "all" (every GPU), "cpu", "cpu:N",
// or a list of GPU ordinals and ids. A GPU that is asked for and missing is an error.
absl::StatusOr<FoundDevices> FindDevices(std::string_view choice);

// Checks every kernel, and falls back to software conversions if that mends a difference.
absl::StatusOr<ReadyDevice> Prove(std::unique_ptr<Device> device);

using Prover = std::function<absl::StatusOr<ReadyDevice>(std::unique_ptr<Device>)>;

// Fails only if every device does.
absl::StatusOr<DeviceSet> ProveAll(FoundDevices found, const Prover& prove = Prove);

// Whether two ids name one device, whatever their case and with or without "GPU-" or "MIG-".
bool SameDeviceId(std::string_view a, std::string_view b);

}  // namespace quantd
