// quantd on test devices. --devices is a list of NAME=TRAIT, where the trait is one of:
//   sticky    every launch spoils the context, as it does on any device after SIGUSR1
//   hung      no launch ends
//   busy      another process uses it
//   faulty    its conversions are wrong, except in software
//   hot       it is throttled, and a launch takes 800 microseconds
//   paced     it runs one launch at a time, at 200 MB/s
//   a number  a launch's microseconds, as a benchmark reads them
// The entry `gpu` is the host's first real GPU, where SIGUSR1 runs a kernel on an illegal address.
// The check at start runs only with the entry `check`.
#include <atomic>
#include <csignal>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"
#include "server/app/program.h"
#include "server/engine/test_device.h"

namespace quantd {
namespace {

std::atomic<bool> spoiled = false, checking = false;

std::unique_ptr<Device> NewTestDevice(const std::string& name, const std::string& trait) {
  auto device = std::make_unique<TestDevice>("GPU-" + name);
  double microseconds = 0;
  device->launch_seconds = absl::SimpleAtod(trait, &microseconds) ? microseconds * 1e-6 : 1e-3;
  device->before_launch = [sticky = trait == "sticky"] {
    return sticky || spoiled ? absl::DataLossError("an illegal address") : absl::OkStatus();
  };
  if (trait == "paced") device->bytes_per_second = 2e8;
  if (trait == "hot") {
    device->launch_seconds = 800e-6;
    device->throttle_reasons = {"hardware_thermal"};
    device->readings = {.sm_clock_mhz = 1200, .max_sm_clock_mhz = 1980, .temperature_celsius = 91};
  }
  if (trait == "hung") device->Hold();
  if (trait == "busy") device->other_processes = 1;
  device->faulty_conversions = trait == "faulty";
  return device;
}

// It uses a device of its own, whose context is the one that the whole process has on that GPU.
absl::Status SpoilRealGpuWhenAsked() {
  while (!spoiled) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  QD_ASSIGN_OR_RETURN(const FoundDevices real, FindDevices("0"));
  QD_ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, real.devices[0]->NewStream());
  QD_RETURN_IF_ERROR(stream->Enqueue({{Op::kTraffic}, {TrafficTask(nullptr, 16, nullptr, 16)}}));
  return stream->Finish().status();
}

absl::StatusOr<FoundDevices> FindTestDevices(std::string_view choice) {
  FoundDevices found;
  for (const std::string_view entry : absl::StrSplit(choice, ',')) {
    const std::pair<std::string, std::string> words = absl::StrSplit(entry, '=');
    if (entry == "check") {
      checking = true;
    } else if (entry == "gpu") {
      QD_ASSIGN_OR_RETURN(FoundDevices real, FindDevices("0"));
      found.devices.push_back(std::move(real.devices[0]));
      std::thread(SpoilRealGpuWhenAsked).detach();
    } else {
      found.devices.push_back(NewTestDevice(words.first, words.second));
    }
  }
  return found;
}

absl::StatusOr<ReadyDevice> ProveIfAsked(std::unique_ptr<Device> device) {
  if (checking) return Prove(std::move(device));
  return ReadyDevice{std::move(device)};
}

}  // namespace
}  // namespace quantd

int main(int argc, char** argv) {
  std::signal(SIGUSR1, [](int /*signal*/) { quantd::spoiled = true; });
  return quantd::RunDaemon(argc, argv, {quantd::FindTestDevices, quantd::ProveIfAsked});
}
