#include "server/engine/engine.h"

#include <algorithm>
#include <utility>

#include "absl/log/log.h"
#include "base/status_macros.h"
#include "base/thread_pool.h"
#include "server/engine/amax_sets.h"

namespace quantd {
namespace {

// Items stay together on a device up to this much, since a launch costs more than they do.
constexpr int64_t kSpreadBytes = 1 << 20;
// More than any real one, with room to add to it.
constexpr int64_t kLoadOfLost = int64_t{1} << 62;

// A request with amax sets can be far larger than the budget, of which it uses this part at a time.
int64_t PaceBytes(const Limits& limits) { return limits.max_queued_bytes / 16; }

// A GPU's lanes spend their time copying on the host, so it takes many to fill PCIe. A CPU
// device's kernels use its threads already.
int BulkLanes(const DeviceInfo& info, size_t devices) {
  const int cores = AvailableCores() / static_cast<int>(devices);
  return info.is_gpu ? std::clamp(cores, 4, 16) : std::clamp(cores / 2, 2, 8);
}

// Messages are counted where they arrive and leave.
void CountTransfer(Metrics& metrics, const Buffer& buffer) {
  if (!buffer.is<RegionBytes>() && !buffer.is<FileBytes>()) return;
  metrics.RecordTransfer(buffer.is<FileBytes>() ? Transport::kFile : Transport::kIpc, buffer.output,
                         buffer.extent.bytes());
}

}  // namespace

Engine::Engine(DeviceSet devices, DataRoots roots, const Limits& limits)
    : limits_(limits),
      devices_(std::move(devices)),
      roots_(std::move(roots)),
      metrics_(limits.max_queued_bytes),
      regions_([this](int count, int64_t bytes) { metrics_.ChangeRegions(count, bytes); }),
      budget_(limits.max_queued_bytes, [this](int64_t change) { metrics_.ChangeMemory(change); }),
      pinned_(limits.max_queued_bytes) {
  for (const FailedDevice& failed : devices_.failed) metrics_.SetHealth(failed.info, false);
  for (const ReadyDevice& ready : devices_.devices) {
    Metrics::OfDevice& metrics = *device_metrics_.emplace_back(std::make_unique<Metrics::OfDevice>(
        metrics_, ready.info(), ready.peak_bytes_per_second(), ready.measured_bytes_per_second));
    Scheduler::Options options{
        .bulk_lanes = BulkLanes(ready.info(), devices_.devices.size()),
        .small_lanes = std::max(BulkLanes(ready.info(), devices_.devices.size()) / 2, 2),
        .max_kernel_seconds = limits.max_kernel_seconds,
        .retained_bytes = retained_bytes(),
        .executor = {.launched =
                         [&metrics](const Launch& launch, double seconds) {
                           metrics.RecordKernel(launch.kernel, Source::kRequest, 1, launch.bytes,
                                                seconds);
                         },
                     .moved = [this](const Buffer& buffer) { CountTransfer(metrics_, buffer); },
                     .copy_files = std::bind_front(&Courtesy::Run, &courtesy_)},
        .on_batch = [&metrics](int items, double waited) { metrics.RecordBatch(items, waited); },
        .on_queue_depth = [&metrics](int change) { metrics.ChangeQueueDepth(change); },
        .on_small_request = [this] { courtesy_.NoteSmallCall(); },
        .on_lost = std::bind_front(&Engine::OnLost, this, schedulers_.size()),
        .hand_over = std::bind_front(&Engine::HandOver, this),
    };
    schedulers_.push_back(
        std::make_unique<Scheduler>(*ready.device, roots_, pinned_, std::move(options)));
  }
  for (size_t i = 0; i < schedulers_.size(); ++i)
    devices_.devices[i].device->WhenLost(
        std::bind_front(&Scheduler::NoteFailure, schedulers_[i].get()));
}

Engine::~Engine() {
  for (const ReadyDevice& ready : devices_.devices) ready.device->WhenLost(nullptr);
}

// CPU devices pin nothing, so the daemon's bound on memory has one budget to spare for them.
int64_t Engine::retained_bytes() const {
  const int64_t cpus = std::ranges::count_if(
      devices_.devices, [](const ReadyDevice& ready) { return !ready.info().is_gpu; });
  return std::min(limits_.max_retained_bytes,
                  limits_.max_queued_bytes / std::max<int64_t>(cpus, 1));
}

void Engine::OnLost(size_t device, const absl::Status& why) {
  const DeviceInfo& info = devices_.devices[device].info();
  LOG(ERROR) << info.id << " is lost until the daemon restarts: " << why.message();
  metrics_.SetHealth(info, false);
  regions_.EndLeasesOn(device);
  const MutexLock lock(mutex_);
  last_loss_ = why;
  if (++losses_ == devices_.devices.size() && notify_) notify_(why);
}

void Engine::WhenNoDeviceIsLeft(std::function<void(const absl::Status&)> notify) {
  const MutexLock lock(mutex_);
  notify_ = std::move(notify);
  if (losses_ == devices_.devices.size() && notify_) notify_(last_loss_);
}

absl::StatusOr<size_t> Engine::FindDevice(std::string_view id) const {
  const auto lost = [](const DeviceInfo& info, const absl::Status& why) {
    return absl::UnavailableError(absl::StrCat(info.id, " is lost: ", why.message()));
  };
  absl::Status status;
  for (size_t i = 0; i < devices_.devices.size(); ++i) {
    const DeviceInfo& info = devices_.devices[i].info();
    if (!id.empty() && !SameDeviceId(info.id, id)) continue;
    if (!schedulers_[i]->lost()) return i;
    status = lost(info, LossOf(i));
  }
  QD_RETURN_IF_ERROR(status);
  for (const FailedDevice& failed : devices_.failed) {
    if (SameDeviceId(failed.info.id, id)) return lost(failed.info, failed.why);
  }
  return absl::NotFoundError(absl::StrCat("this daemon has no device \"", id.substr(0, 64), "\""));
}

std::vector<int64_t> Engine::Loads() const {
  std::vector<int64_t> loads(schedulers_.size());
  for (size_t i = 0; i < loads.size(); ++i)
    loads[i] = schedulers_[i]->lost() ? kLoadOfLost : schedulers_[i]->load();
  return loads;
}

bool Engine::HandOver(Request& request, Item& item) {
  if (!item.movable) return false;
  const std::vector<int64_t> loads = Loads();
  const auto least = std::ranges::min_element(loads);
  if (*least == kLoadOfLost) return false;
  item.status = absl::OkStatus();
  item.device = least - loads.begin();
  schedulers_[*item.device]->Submit(request, {&item});
  return true;
}

int64_t Engine::HeldBy(const Request& request) const {
  if (HasAmaxSets(request)) return HeldByAmaxSets(request, PaceBytes(limits_));
  int64_t bytes = 0;
  for (const Item& item : request.items) bytes += item.HeldBytes();
  return bytes;
}

void Engine::Submit(Request& request) {
  if (HasAmaxSets(request)) {
    RunAmaxSets(request, PaceBytes(limits_), std::bind_front(&Engine::Spread, this));
  } else {
    Spread(request);
  }
}

void Engine::Spread(Request& request) {
  const size_t count = schedulers_.size();
  std::vector<std::vector<Item*>> shares(count);
  std::vector<int64_t> loads = Loads();
  // Idle devices tie, and take turns.
  size_t chosen = turn_++ % count;
  int64_t run = kSpreadBytes;
  // The one more keeps the request alive until this loop is over.
  int64_t unfinished = 1;
  for (Item& item : request.items) {
    if (!item.status.ok()) continue;
    if (run >= kSpreadBytes) {
      const auto least = std::ranges::min_element(loads);
      if (*least < loads[chosen]) chosen = least - loads.begin();
      run = 0;
    }
    const size_t device = item.device.value_or(chosen);
    item.movable = !item.device;
    item.device = device;
    run += item.cast.Bytes();
    loads[device] += item.cast.Bytes();
    shares[device].push_back(&item);
    ++unfinished;
  }
  request.unfinished = unfinished;
  for (size_t i = 0; i < count; ++i) {
    if (!shares[i].empty()) schedulers_[i]->Submit(request, std::move(shares[i]));
  }
  request.Finish(1);
}

}  // namespace quantd
