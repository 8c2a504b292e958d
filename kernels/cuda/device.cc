#include "kernels/cuda/device.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <cstring>
#include <string>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/cuda/nvml.h"
#include "kernels/cuda/status.h"
#include "kernels/cuda/stream.h"

namespace quantd::cuda {
namespace {

std::string FormatUuid(const cudaUUID_t& uuid) {
  std::string text = absl::BytesToHexString({uuid.bytes, sizeof(uuid.bytes)});
  for (const size_t place : {20, 16, 12, 8}) text.insert(place, "-");
  return text;
}

absl::StatusOr<DeviceInfo> Describe(int ordinal) {
  cudaDeviceProp properties{};
  QD_RETURN_IF_ERROR(ToStatus(cudaGetDeviceProperties(&properties, ordinal), "describing a GPU"));
  int kilohertz = 0;
  QD_RETURN_IF_ERROR(ToStatus(
      cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, ordinal), "describing a GPU"));
  return DeviceInfo{
      .id = DeviceId(FormatUuid(properties.uuid), properties.name),
      .model = properties.name,
      .driver = DriverVersion(),
      .is_gpu = true,
      .compute_capability = properties.major * 10 + properties.minor,
      .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem),
      .cache_bytes = properties.l2CacheSize,
      // Two transfers for each clock.
      .peak_bytes_per_second = 2e3 * kilohertz * properties.memoryBusWidth / 8,
  };
}

// The runtime API cannot measure an allocation, and the driver is not linked.
absl::StatusOr<int64_t> AllocationSize(void* base) {
  void* function = nullptr;
  QD_RETURN_IF_ERROR(ToStatus(
      cudaGetDriverEntryPointByVersion("cuMemGetAddressRange", &function, 12000, cudaEnableDefault),
      "measuring a region"));
  const auto address = reinterpret_cast<CUdeviceptr>(base);
  CUdeviceptr start = 0;
  size_t size = 0;
  if (function == nullptr || reinterpret_cast<decltype(&cuMemGetAddressRange)>(function)(
                                 &start, &size, address) != CUDA_SUCCESS) {
    return absl::InternalError("the driver could not measure the region");
  }
  return static_cast<int64_t>(start + size - address);
}

class CudaDevice final : public Device {
 public:
  CudaDevice(int ordinal, DeviceInfo info) : ordinal_(ordinal), info_(std::move(info)) {}

  const DeviceInfo& info() const override { return info_; }

  DeviceState State() override {
    size_t free = 0;
    size_t total = 0;
    if (Select().ok()) cudaMemGetInfo(&free, &total);
    DeviceState state{.free_bytes = static_cast<int64_t>(free)};
    ReadManagementState(info_.id, state);
    return state;
  }

  absl::StatusOr<Memory> Allocate(int64_t bytes) override {
    QD_RETURN_IF_ERROR(Select());
    void* address = nullptr;
    QD_RETURN_IF_ERROR(ToStatus(cudaMalloc(&address, bytes),
                                absl::StrCat("allocating ", bytes, " bytes on the GPU")));
    return Own(address, bytes, cudaFree);
  }

  absl::StatusOr<Memory> AllocateStaging(int64_t bytes) override {
    QD_RETURN_IF_ERROR(Select());
    void* address = nullptr;
    QD_RETURN_IF_ERROR(
        ToStatus(cudaMallocHost(&address, bytes), absl::StrCat("pinning ", bytes, " bytes")));
    return Own(address, bytes, cudaFreeHost);
  }

  absl::StatusOr<Memory> Pin(Memory host) override {
    QD_RETURN_IF_ERROR(Select());
    QD_RETURN_IF_ERROR(ToStatus(cudaHostRegister(host.data(), host.size, cudaHostRegisterDefault),
                                absl::StrCat("pinning ", host.size, " bytes")));
    // The pages are let go before they are freed.
    const auto both = std::make_shared<std::array<Memory, 2>>(
        std::array{host, Own(host.data(), host.size, cudaHostUnregister)});
    return Memory{{both, host.data()}, host.size};
  }

  absl::StatusOr<Memory> Import(std::string_view handle) override {
    cudaIpcMemHandle_t ipc{};
    if (handle.size() != sizeof(ipc))
      return Invalid("a CUDA IPC handle has ", sizeof(ipc), " bytes, not ", handle.size());
    std::memcpy(&ipc, handle.data(), sizeof(ipc));
    QD_RETURN_IF_ERROR(Select());
    void* address = nullptr;
    const absl::Status opened =
        ToStatus(cudaIpcOpenMemHandle(&address, ipc, cudaIpcMemLazyEnablePeerAccess),
                 "opening the IPC handle");
    if (absl::IsInternal(opened)) return Invalid(opened.message());
    QD_RETURN_IF_ERROR(opened);
    Memory memory = Own(address, 0, cudaIpcCloseMemHandle);
    // A handle from another GPU opens as peer memory, which is not what the client said it is.
    cudaPointerAttributes attributes{};
    QD_RETURN_IF_ERROR(
        ToStatus(cudaPointerGetAttributes(&attributes, address), "describing a region"));
    if (attributes.device != ordinal_) return Invalid("the handle names memory on another GPU");
    QD_ASSIGN_OR_RETURN(memory.size, AllocationSize(address));
    return memory;
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override {
    return cuda::NewStream(*this, ordinal_, software_);
  }

  void UseSoftwareConversions() override { software_ = true; }

 private:
  absl::Status Select() const { return ToStatus(cudaSetDevice(ordinal_), "selecting the GPU"); }

  Memory Own(void* address, int64_t size, cudaError_t (*release)(void*)) const {
    return {{static_cast<uint8_t*>(address),
             [ordinal = ordinal_, release](uint8_t* bytes) {
               cudaSetDevice(ordinal);
               release(bytes);
             }},
            size};
  }

  const int ordinal_;
  const DeviceInfo info_;
  std::atomic<bool> software_ = false;
};

}  // namespace

absl::StatusOr<std::vector<std::unique_ptr<Device>>> FindGpus() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorNoDevice) return absl::NotFoundError("no GPU is visible");
  if (error == cudaErrorInsufficientDriver || error == cudaErrorStubLibrary) {
    int version = 0;
    cudaDriverGetVersion(&version);
    return absl::NotFoundError(version == 0
                                   ? "there is no NVIDIA driver"
                                   : "the NVIDIA driver is older than CUDA 13 needs (580)");
  }
  QD_RETURN_IF_ERROR(ToStatus(error, "looking for GPUs"));
  std::vector<std::unique_ptr<Device>> devices;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    QD_ASSIGN_OR_RETURN(DeviceInfo info, Describe(ordinal));
    devices.push_back(std::make_unique<CudaDevice>(ordinal, std::move(info)));
  }
  return devices;
}

}  // namespace quantd::cuda
