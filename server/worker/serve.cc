// The worker's side: one thread for the device, and one for each stream.
#include <unistd.h>

#include <map>
#include <thread>
#include <utility>

#include "base/status_macros.h"
#include "server/worker/protocol.h"
#include "server/worker/worker.h"

namespace quantd::worker {
namespace {

// Gives each packet to `answer`, until the channel closes.
void Listen(const Channel& channel, const std::function<absl::Status(Packet&, Packet&)>& answer) {
  for (absl::StatusOr<Packet> call; (call = channel.Receive()).ok();) {
    Packet reply;
    const absl::Status status = answer(*call, reply.PutStatus(absl::OkStatus()));
    if (!channel.Send(status.ok() ? reply : Packet().PutStatus(status)).ok()) return;
  }
}

class StreamServer {
 public:
  explicit StreamServer(std::unique_ptr<Stream> stream) : stream_(std::move(stream)) {}

  absl::Status Answer(Packet& call, Packet& reply) {
    // After a failure, nothing more of the packet is enqueued.
    absl::Status status;
    while (true) {
      switch (call.Take<StreamCall>()) {
        case StreamCall::kCopy: {
          const auto to = call.Take<Plane>(), from = call.Take<Plane>();
          const auto extent = call.Take<Extent>();
          if (status.ok()) status = stream_->Copy(to, from, extent);
          break;
        }
        case StreamCall::kEnqueue:
          if (const Launch launch = TakeLaunch(call); status.ok())
            status = stream_->Enqueue(launch);
          break;
        case StreamCall::kForget:
          replays_.erase(call.Take<int64_t>());
          break;
        case StreamCall::kFinish:
          QD_RETURN_IF_ERROR(Finish(reply));
          return status;
        case StreamCall::kRecord:
          return status.ok() ? Record(call) : status;
        case StreamCall::kReplay:
          return status.ok() ? Run(*replays_.at(call.Take<int64_t>()), reply) : status;
      }
    }
  }

 private:
  absl::Status Finish(Packet& reply) {
    QD_ASSIGN_OR_RETURN(const std::vector<double> seconds, stream_->Finish());
    for (const double one : seconds) reply.Put(one);
    return absl::OkStatus();
  }

  absl::Status Record(Packet& call) {
    const auto id = call.Take<int64_t>();
    const auto as_graph = call.Take<bool>();
    std::vector<Launch> launches;
    while (!call.empty()) launches.push_back(TakeLaunch(call));
    QD_ASSIGN_OR_RETURN(replays_[id], stream_->Record(launches, as_graph));
    return absl::OkStatus();
  }

  static absl::Status Run(Replay& replay, Packet& reply) {
    QD_ASSIGN_OR_RETURN(const double seconds, replay.Run());
    reply.Put(seconds);
    return absl::OkStatus();
  }

  const std::unique_ptr<Stream> stream_;
  std::map<int64_t, std::unique_ptr<Replay>> replays_;
};

class DeviceServer {
 public:
  explicit DeviceServer(Device& device) : device_(device) {}

  absl::Status Answer(Packet& call, Packet& reply) {
    switch (call.Take<DeviceCall>()) {
      case DeviceCall::kAllocate:
        return Keep(device_.Allocate(call.Take<int64_t>()), reply);
      case DeviceCall::kPin: {
        QD_ASSIGN_OR_RETURN(const Memory shared, MapShared(call.file, call.Take<int64_t>()));
        return Keep(device_.Pin(shared), reply);
      }
      case DeviceCall::kImport:
        return Keep(device_.Import(call.TakeText()), reply);
      case DeviceCall::kFree:
        kept_.erase(kept_.find(call.Take<uint8_t*>()));
        break;
      case DeviceCall::kNewStream:
        return StartStream(std::move(call.file));
      case DeviceCall::kState: {
        const DeviceState state = device_.State();
        reply.Put(state.free_bytes, state.other_processes, state.readings);
        for (const std::string& reason : state.throttle_reasons) reply.PutText(reason);
        break;
      }
      case DeviceCall::kUseSoftwareConversions:
        device_.UseSoftwareConversions();
        break;
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Keep(const absl::StatusOr<Memory>& memory, Packet& reply) {
    QD_RETURN_IF_ERROR(memory.status());
    kept_.emplace(memory->data(), *memory);
    reply.Put(memory->data(), memory->size);
    return absl::OkStatus();
  }

  absl::Status StartStream(File socket) {
    QD_ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, device_.NewStream());
    std::thread([socket = std::move(socket), stream = std::move(stream)]() mutable {
      StreamServer server(std::move(stream));
      Listen(Channel(std::move(socket)), std::bind_front(&StreamServer::Answer, &server));
    }).detach();
    return absl::OkStatus();
  }

  Device& device_;
  // A handle that is imported twice gives one address.
  std::multimap<uint8_t*, Memory> kept_;
};

}  // namespace

void Serve(Device& device) {
  DeviceServer server(device);
  Listen(Channel({kDeviceSocket, "socket"}), std::bind_front(&DeviceServer::Answer, &server));
  // Streams may still be at work, so nothing is destroyed.
  _exit(0);
}

}  // namespace quantd::worker
