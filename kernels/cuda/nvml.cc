#include "kernels/cuda/nvml.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

namespace quantd::cuda {
namespace {

constexpr int kSuccess = 0;
constexpr int kInsufficientSize = 7;
constexpr int kMissing = -1;

// The bits of nvmlClocksEventReasons that mean a slowdown. Idling is not one.
constexpr std::array<std::pair<uint64_t, std::string_view>, 6> kThrottleReasons = {{
    {0x02, "application_clocks"},
    {0x04, "power_cap"},
    {0x08, "hardware_slowdown"},
    {0x20, "software_thermal"},
    {0x40, "hardware_thermal"},
    {0x80, "power_brake"},
}};

template <class... Arguments>
int CallIn(void* library, const char* name, Arguments... arguments) {
  void* function = library == nullptr ? nullptr : dlsym(library, name);
  return function == nullptr ? kMissing
                             : reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

template <class... Arguments>
int Call(const char* name, Arguments... arguments) {
  static void* const library = [] {
    void* opened = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    return CallIn(opened, "nvmlInit_v2") == kSuccess ? opened : nullptr;
  }();
  return CallIn(library, name, arguments...);
}

}  // namespace

std::string DriverVersion() {
  std::array<char, 96> version{};
  Call("nvmlSystemGetDriverVersion", version.data(), static_cast<unsigned>(version.size()));
  return version.data();
}

void ReadManagementState(const std::string& uuid, DeviceState& state) {
  void* device = nullptr;
  if (Call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &device) != kSuccess) return;
  uint64_t reasons = 0;
  Call("nvmlDeviceGetCurrentClocksEventReasons", device, &reasons);
  for (const auto& [bit, name] : kThrottleReasons) {
    if ((reasons & bit) != 0) state.throttle_reasons.emplace_back(name);
  }
  // Asked with no room for a list, the call gives the count. One of them is this process.
  unsigned count = 0;
  if (Call("nvmlDeviceGetComputeRunningProcesses_v3", device, &count,
           static_cast<void*>(nullptr)) == kInsufficientSize) {
    state.other_processes = std::max(static_cast<int>(count) - 1, 0);
  }
}

}  // namespace quantd::cuda
