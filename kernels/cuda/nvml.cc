#include "kernels/cuda/nvml.h"

#include <dlfcn.h>
#include <nvml.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

namespace quantd::cuda {
namespace {

// The reasons that mean a slowdown. Idling is not one.
constexpr std::array<std::pair<uint64_t, std::string_view>, 6> kThrottleReasons = {{
    {nvmlClocksEventReasonApplicationsClocksSetting, "application_clocks"},
    {nvmlClocksEventReasonSwPowerCap, "power_cap"},
    {nvmlClocksThrottleReasonHwSlowdown, "hardware_slowdown"},
    {nvmlClocksEventReasonSwThermalSlowdown, "software_thermal"},
    {nvmlClocksThrottleReasonHwThermalSlowdown, "hardware_thermal"},
    {nvmlClocksThrottleReasonHwPowerBrakeSlowdown, "power_brake"},
}};

template <class Function, class... Arguments>
nvmlReturn_t CallIn(void* library, const char* name, Arguments... arguments) {
  void* function = library == nullptr ? nullptr : dlsym(library, name);
  return function == nullptr ? NVML_ERROR_FUNCTION_NOT_FOUND
                             : reinterpret_cast<Function*>(function)(arguments...);
}

// It comes with the driver, so it cannot be linked. Null if it is missing.
void* Library() {
  static void* const library = [] {
    void* opened = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    return CallIn<decltype(nvmlInit_v2)>(opened, "nvmlInit_v2") == NVML_SUCCESS ? opened : nullptr;
  }();
  return library;
}

#define QD_NVML(function, ...) CallIn<decltype(function)>(Library(), #function, __VA_ARGS__)

// Null if there is none.
nvmlDevice_t Find(const std::string& id) {
  nvmlDevice_t device = nullptr;
  return QD_NVML(nvmlDeviceGetHandleByUUID, id.c_str(), &device) == NVML_SUCCESS ? device : nullptr;
}

std::optional<int64_t> TemperatureOf(nvmlDevice_t card) {
  nvmlTemperature_t read{.version = nvmlTemperature_v1, .sensorType = NVML_TEMPERATURE_GPU};
  if (QD_NVML(nvmlDeviceGetTemperatureV, card, &read) != NVML_SUCCESS) return std::nullopt;
  return read.temperature;
}

Readings ReadingsOf(nvmlDevice_t card) {
  unsigned value = 0;
  unsigned long long count = 0;
  const auto valued = [&](nvmlReturn_t result, int64_t unit = 1) {
    return result == NVML_SUCCESS ? std::optional(value / unit) : std::nullopt;
  };
  const auto errors = [&](nvmlMemoryErrorType_t type) {
    return QD_NVML(nvmlDeviceGetTotalEccErrors, card, type, NVML_VOLATILE_ECC, &count) ==
                   NVML_SUCCESS
               ? std::optional<int64_t>(count)
               : std::nullopt;
  };
  return {
      .sm_clock_mhz = valued(QD_NVML(nvmlDeviceGetClockInfo, card, NVML_CLOCK_SM, &value)),
      .max_sm_clock_mhz = valued(QD_NVML(nvmlDeviceGetMaxClockInfo, card, NVML_CLOCK_SM, &value)),
      .memory_clock_mhz = valued(QD_NVML(nvmlDeviceGetClockInfo, card, NVML_CLOCK_MEM, &value)),
      .max_memory_clock_mhz =
          valued(QD_NVML(nvmlDeviceGetMaxClockInfo, card, NVML_CLOCK_MEM, &value)),
      .power_limit_watts = valued(QD_NVML(nvmlDeviceGetEnforcedPowerLimit, card, &value), 1000),
      .default_power_limit_watts =
          valued(QD_NVML(nvmlDeviceGetPowerManagementDefaultLimit, card, &value), 1000),
      .temperature_celsius = TemperatureOf(card),
      .corrected_ecc_errors = errors(NVML_MEMORY_ERROR_TYPE_CORRECTED),
      .uncorrected_ecc_errors = errors(NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
      .link_width = valued(QD_NVML(nvmlDeviceGetCurrPcieLinkWidth, card, &value)),
      .max_link_width = valued(QD_NVML(nvmlDeviceGetMaxPcieLinkWidth, card, &value)),
  };
}

}  // namespace

std::string DriverVersion() {
  std::array<char, NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE> version{};
  QD_NVML(nvmlSystemGetDriverVersion, version.data(), static_cast<unsigned>(version.size()));
  return version.data();
}

std::string DeviceId(const std::string& uuid, const std::string& model) {
  // An instance's model is its card's with its profile, as in "NVIDIA H100 80GB HBM3 MIG 3g.40gb".
  const bool instance =
      Find("GPU-" + uuid) == nullptr &&
      (Find("MIG-" + uuid) != nullptr || model.find(" MIG ") != std::string::npos);
  return (instance ? "MIG-" : "GPU-") + uuid;
}

void ReadManagementState(const std::string& id, DeviceState& state) {
  nvmlDevice_t device = Find(id);
  if (device == nullptr) return;
  // An instance has processes of its own, and its card's clocks, power and link.
  nvmlDevice_t card = nullptr;
  if (QD_NVML(nvmlDeviceGetDeviceHandleFromMigDeviceHandle, device, &card) != NVML_SUCCESS)
    card = device;
  unsigned long long reasons = 0;
  QD_NVML(nvmlDeviceGetCurrentClocksEventReasons, card, &reasons);
  state.readings = ReadingsOf(card);
  for (const auto& [bit, name] : kThrottleReasons) {
    if ((reasons & bit) != 0) state.throttle_reasons.emplace_back(name);
  }
  // Asked with no room for a list, the call gives the count. One of them is this process.
  unsigned count = 0;
  if (QD_NVML(nvmlDeviceGetComputeRunningProcesses_v3, device, &count, nullptr) ==
      NVML_ERROR_INSUFFICIENT_SIZE) {
    state.other_processes = std::max(static_cast<int>(count) - 1, 0);
  }
}

}  // namespace quantd::cuda
