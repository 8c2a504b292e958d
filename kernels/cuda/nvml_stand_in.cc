// Stands in for NVML in tests. It has the card GPU-a, on which is the MIG instance MIG-b.
#include <nvml.h>

#include <string_view>

struct nvmlDevice_st {
  unsigned processes;
};

namespace {

nvmlDevice_st card{5}, instance{2};

template <class Value>
nvmlReturn_t OfCard(nvmlDevice_t device, Value* to, int value) {
  if (device != &card) return NVML_ERROR_INVALID_ARGUMENT;
  *to = value;
  return NVML_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility push(default)

nvmlReturn_t nvmlInit_v2() { return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* uuid, nvmlDevice_t* device) {
  const std::string_view id = uuid;
  if (id != "GPU-a" && id != "MIG-b") return NVML_ERROR_NOT_FOUND;
  *device = id == "GPU-a" ? &card : &instance;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t mig, nvmlDevice_t* device) {
  if (mig != &instance) return NVML_ERROR_INVALID_ARGUMENT;
  *device = &card;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned* count,
                                                     nvmlProcessInfo_t* /*list*/) {
  *count = device->processes;
  return NVML_ERROR_INSUFFICIENT_SIZE;
}

nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device, unsigned long long* bits) {
  return OfCard(device, bits, nvmlClocksEventReasonGpuIdle | nvmlClocksEventReasonSwPowerCap);
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned* clock) {
  return OfCard(device, clock, type == NVML_CLOCK_SM ? 1410 : 2619);
}

nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t device, unsigned* limit) {
  return OfCard(device, limit, 350'000);
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t /*counter*/,
                                         unsigned long long* count) {
  return OfCard(device, count, type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? 7 : 0);
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t /*device*/, unsigned* /*width*/) {
  return NVML_ERROR_NOT_SUPPORTED;
}

#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
