// The daemon's side: a Device whose calls go to a worker.
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <utility>

#include "base/status_macros.h"
#include "server/worker/link.h"
#include "server/worker/protocol.h"
#include "server/worker/worker.h"

namespace quantd::worker {
namespace {

// The daemon sees device memory at the worker's address plus this, which no pointer of its own has.
constexpr uintptr_t kRemote = uintptr_t{1} << 62;
// Memory that the worker cannot see is copied through a buffer of this size.
constexpr int64_t kBounceBytes = 1 << 20;

uint8_t* Pointer(uintptr_t address) {
  return reinterpret_cast<uint8_t*>(address);  // NOLINT(performance-no-int-to-ptr)
}

class ProxyDevice final : public Device {
 public:
  ProxyDevice(std::unique_ptr<Link> link, DeviceInfo info)
      : link_(std::move(link)), info_(std::move(info)) {}

  const DeviceInfo& info() const override { return info_; }

  DeviceState State() override {
    absl::StatusOr<Packet> reply = link_->CallDevice(Packet().Put(DeviceCall::kState));
    if (!reply.ok()) return {};
    DeviceState state{.free_bytes = reply->Take<int64_t>(),
                      .other_processes = reply->Take<int>(),
                      .readings = reply->Take<Readings>()};
    while (!reply->empty()) state.throttle_reasons.push_back(reply->TakeText());
    return state;
  }

  absl::StatusOr<Memory> Allocate(int64_t bytes) override {
    return Remote(Packet().Put(DeviceCall::kAllocate, bytes));
  }

  absl::StatusOr<Memory> Import(std::string_view handle) override {
    return Remote(Packet().Put(DeviceCall::kImport).PutText(handle));
  }

  absl::StatusOr<Memory> AllocateStaging(int64_t bytes) override {
    Packet call;
    call.Put(DeviceCall::kPin, bytes).file = {memfd_create("quantd-staging", MFD_CLOEXEC),
                                              "staging memory"};
    if (const absl::Status sized = call.file.Resize(bytes); !sized.ok())
      return absl::ResourceExhaustedError(sized.message());
    QD_ASSIGN_OR_RETURN(const Memory ours, MapShared(call.file, bytes));
    QD_ASSIGN_OR_RETURN(const Memory theirs, Remote(call));
    const auto forget = [this, ours, theirs](uint8_t* start) {
      const MutexLock lock(mutex_);
      staging_.erase(reinterpret_cast<uintptr_t>(start));
    };
    const Memory staging{{ours.data(), forget}, bytes};
    const MutexLock lock(mutex_);
    staging_[reinterpret_cast<uintptr_t>(ours.data())] = {
        reinterpret_cast<uintptr_t>(theirs.data()) - kRemote, bytes};
    return staging;
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override;

  void UseSoftwareConversions() override {
    link_->CallDevice(Packet().Put(DeviceCall::kUseSoftwareConversions)).IgnoreError();
  }
  void Abandon(const absl::Status& why) override { link_->Kill(why).IgnoreError(); }
  void WhenLost(const std::function<void(const absl::Status&)>& notify) override {
    link_->WhenLost(notify);
  }

  Link& link() { return *link_; }

  // The worker's address for device or staging memory, and null for any other.
  uint8_t* Translate(const uint8_t* bytes) {
    const auto address = reinterpret_cast<uintptr_t>(bytes);
    if (address == 0) return nullptr;
    if (address >= kRemote) return Pointer(address - kRemote);
    const MutexLock lock(mutex_);
    const auto found = staging_.lower_bound(address);
    if (found == staging_.end() ||
        std::cmp_greater_equal(address - found->first, found->second.size))
      return nullptr;
    return Pointer(found->second.theirs + (address - found->first));
  }

 private:
  struct Staging {
    uintptr_t theirs;
    int64_t size;
  };

  absl::StatusOr<Memory> Remote(const Packet& call) {
    QD_ASSIGN_OR_RETURN(Packet reply, link_->CallDevice(call));
    const auto address = reply.Take<uintptr_t>();
    const auto free = [this, address](uint8_t* /*bytes*/) {
      link_->CallDevice(Packet().Put(DeviceCall::kFree, address)).IgnoreError();
    };
    return Memory{{Pointer(address + kRemote), free}, reply.Take<int64_t>()};
  }

  const std::unique_ptr<Link> link_;
  const DeviceInfo info_;
  Mutex mutex_;
  // By the daemon's address, highest first.
  std::map<uintptr_t, Staging, std::greater<>> staging_ ABSL_GUARDED_BY(mutex_);
};

// Gathers its work, and sends it when a result is wanted.
class ProxyStream final : public Stream {
 public:
  ProxyStream(ProxyDevice& device, std::shared_ptr<Channel> channel)
      : device_(device), channel_(std::move(channel)) {}

  absl::Status Copy(Plane to, Plane from, Extent extent) override {
    if (extent.bytes() == 0) return absl::OkStatus();
    const Plane their_to{device_.Translate(to.bytes), to.pitch};
    const Plane their_from{device_.Translate(from.bytes), from.pitch};
    if (their_to.bytes == nullptr || their_from.bytes == nullptr)
      return Bounce(to, from, extent, their_from.bytes == nullptr, their_to.bytes == nullptr);
    pending_.Put(StreamCall::kCopy, their_to, their_from, extent);
    return absl::OkStatus();
  }

  absl::Status Enqueue(const Launch& launch) override {
    Add(pending_.Put(StreamCall::kEnqueue), launch);
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<double>> Finish() override {
    const absl::Status status = Flush();
    std::vector<double> seconds = std::exchange(seconds_, {});
    QD_RETURN_IF_ERROR(status);
    return seconds;
  }

  absl::StatusOr<std::unique_ptr<Replay>> Record(std::span<const Launch> launches,
                                                 bool as_graph) override {
    pending_.Put(StreamCall::kRecord, ++replays_, as_graph);
    for (const Launch& launch : launches) Add(pending_, launch);
    QD_RETURN_IF_ERROR(Call().status());
    return std::make_unique<ProxyReplay>(*this, replays_);
  }

 private:
  class ProxyReplay final : public Replay {
   public:
    ProxyReplay(ProxyStream& stream, int64_t id) : stream_(stream), id_(id) {}
    ~ProxyReplay() override { stream_.pending_.Put(StreamCall::kForget, id_); }

    absl::StatusOr<double> Run() override {
      stream_.pending_.Put(StreamCall::kReplay, id_);
      QD_ASSIGN_OR_RETURN(Packet reply, stream_.Call());
      return reply.Take<double>();
    }

   private:
    ProxyStream& stream_;
    const int64_t id_;
  };

  void Add(Packet& packet, const Launch& launch) {
    PutLaunch(packet, launch, [&](const uint8_t* bytes) { return device_.Translate(bytes); });
  }

  absl::StatusOr<Packet> Call() {
    return device_.link().CallStream(*channel_, std::exchange(pending_, {}));
  }

  absl::Status Flush() {
    pending_.Put(StreamCall::kFinish);
    QD_ASSIGN_OR_RETURN(Packet reply, Call());
    while (!reply.empty()) seconds_.push_back(reply.Take<double>());
    return absl::OkStatus();
  }

  // A copy with the daemon's own memory on one side or both. As in CUDA, it waits for the stream.
  absl::Status Bounce(Plane to, Plane from, Extent extent, bool own_from, bool own_to) {
    if (bounce_.size == 0) {
      QD_ASSIGN_OR_RETURN(bounce_, device_.AllocateStaging(kBounceBytes));
    }
    const int64_t width = std::min(extent.row_bytes, kBounceBytes), height = kBounceBytes / width;
    for (int64_t row = 0; row < extent.rows; row += height) {
      for (int64_t offset = 0; offset < extent.row_bytes; offset += width) {
        const Extent piece{std::min(height, extent.rows - row),
                           std::min(width, extent.row_bytes - offset)};
        const Plane target{to.At(row, offset), to.pitch}, source{from.At(row, offset), from.pitch};
        const Plane between{bounce_.data(), piece.row_bytes};
        if (own_from) CopyRows(between, source, piece);
        if (!own_from) QD_RETURN_IF_ERROR(Copy(between, source, piece));
        if (!own_to) QD_RETURN_IF_ERROR(Copy(target, between, piece));
        QD_RETURN_IF_ERROR(Flush());
        if (own_to) CopyRows(target, between, piece);
      }
    }
    return absl::OkStatus();
  }

  ProxyDevice& device_;
  const std::shared_ptr<Channel> channel_;
  Packet pending_;
  std::vector<double> seconds_;
  Memory bounce_;
  int64_t replays_ = 0;
};

absl::StatusOr<std::unique_ptr<Stream>> ProxyDevice::NewStream() {
  QD_ASSIGN_OR_RETURN(std::shared_ptr<Channel> channel, link_->NewStream());
  return std::make_unique<ProxyStream>(*this, std::move(channel));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> Start(const std::vector<std::string>& arguments,
                                              DeviceInfo info, double max_seconds) {
  QD_ASSIGN_OR_RETURN(std::unique_ptr<Link> link, Link::Start(arguments, max_seconds));
  return std::make_unique<ProxyDevice>(std::move(link), std::move(info));
}

}  // namespace quantd::worker
