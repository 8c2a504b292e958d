#include "server/engine/devices.h"

#include <algorithm>
#include <future>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "base/thread_pool.h"
#include "kernels/cpu/device.h"
#include "kernels/cross_check.h"
#include "kernels/cuda/device.h"
#include "server/benchmark/runner.h"

namespace quantd {
namespace {

using Devices = std::vector<std::unique_ptr<Device>>;

constexpr int kMaxCpuDevices = 64;

Devices CpuDevices(int count) {
  Devices devices;
  for (int i = 0; i < count; ++i)
    devices.push_back(cpu::NewDevice(count == 1 ? "cpu" : absl::StrCat("cpu-", i),
                                     std::max(AvailableCores() / count, 1)));
  return devices;
}

absl::StatusOr<Devices> PickGpus(Devices gpus, std::string_view list) {
  Devices picked;
  for (const std::string_view name : absl::StrSplit(list, ',')) {
    size_t index = 0;
    if (!absl::SimpleAtoi(name, &index)) {
      index =
          std::ranges::find_if(
              gpus, [&](const auto& gpu) { return gpu && SameDeviceId(gpu->info().id, name); }) -
          gpus.begin();
    }
    if (index >= gpus.size() || gpus[index] == nullptr)
      return Invalid("\"", name, "\" is not one of the ", gpus.size(),
                     " visible GPUs, or is named twice");
    picked.push_back(std::move(gpus[index]));
  }
  return picked;
}

absl::StatusOr<Devices> Choose(std::string_view choice, std::string& cpu_reason) {
  if (choice == "cpu") return CpuDevices(1);
  if (absl::ConsumePrefix(&choice, "cpu:")) {
    int count = 0;
    if (!absl::SimpleAtoi(choice, &count) || count < 1 || count > kMaxCpuDevices)
      return Invalid("cpu:N takes a count from 1 to ", kMaxCpuDevices);
    return CpuDevices(count);
  }
  absl::StatusOr<Devices> gpus = cuda::FindGpus();
  if (absl::IsNotFound(gpus.status())) {
    if (choice != "auto") return Invalid("this asks for a GPU, but ", gpus.status().message());
    cpu_reason = gpus.status().message();
    return CpuDevices(1);
  }
  if (!gpus.ok() || choice == "auto" || choice == "all") return gpus;
  return PickGpus(*std::move(gpus), choice);
}

}  // namespace

bool SameDeviceId(std::string_view a, std::string_view b) {
  const auto bare = [](std::string_view id) {
    return absl::StartsWithIgnoreCase(id, "GPU-") || absl::StartsWithIgnoreCase(id, "MIG-")
               ? id.substr(4)
               : id;
  };
  return absl::EqualsIgnoreCase(bare(a), bare(b));
}

absl::StatusOr<ReadyDevice> Prove(std::unique_ptr<Device> device) {
  ReadyDevice ready{std::move(device)};
  QD_ASSIGN_OR_RETURN(CrossCheck check, CrossCheck::Create(*ready.device));
  absl::Status status = check.CompareEveryKernel();
  if (absl::IsInternal(status)) {
    LOG(WARNING) << "Switching to software conversions: " << status.message();
    ready.device->UseSoftwareConversions();
    ready.software_conversions = true;
    status = check.CompareEveryKernel();
  }
  QD_RETURN_IF_ERROR(status);
  // A GPU that others have filled can still serve regions. It has its peak without this figure.
  const absl::StatusOr<double> measured = MeasureBandwidth(*ready.device);
  if (!ready.info().is_gpu || !absl::IsResourceExhausted(measured.status()))
    QD_RETURN_IF_ERROR(measured.status());
  ready.measured_bytes_per_second = measured.value_or(0);
  return ready;
}

absl::StatusOr<FoundDevices> FindDevices(std::string_view choice) {
  FoundDevices found;
  QD_ASSIGN_OR_RETURN(found.devices,
                      About(absl::StrCat("--devices ", choice), Choose(choice, found.cpu_reason)));
  return found;
}

absl::StatusOr<DeviceSet> ProveAll(FoundDevices found, const Prover& prove) {
  std::vector<std::pair<DeviceInfo, std::future<absl::StatusOr<ReadyDevice>>>> proofs;
  for (std::unique_ptr<Device>& device : found.devices) {
    const DeviceInfo info = device->info();
    // CPU devices share one memory, so they are measured in turn.
    const std::launch when = info.is_gpu ? std::launch::async : std::launch::deferred;
    proofs.emplace_back(info, std::async(when, prove, std::move(device)));
  }
  DeviceSet set{.cpu_reason = found.cpu_reason};
  for (auto& [info, proof] : proofs) {
    if (absl::StatusOr<ReadyDevice> ready = proof.get(); ready.ok()) {
      set.devices.push_back(*std::move(ready));
    } else {
      set.failed.push_back({info, About(info.id + " failed its check", ready.status())});
    }
  }
  if (!set.devices.empty()) return set;
  return InLines(absl::InternalError(absl::StrJoin(
      set.failed, "\n",
      [](std::string* out, const FailedDevice& one) { out->append(one.why.message()); })));
}

}  // namespace quantd
