// What a daemon asks of a worker. Every packet is answered with a status, and if that is ok, with
// the results below. Addresses are the worker's.
#pragma once

#include <sys/mman.h>

#include <cerrno>
#include <cstdint>

#include "kernels/device.h"
#include "server/worker/channel.h"

namespace quantd::worker {

// The worker's end of the device's channel.
inline constexpr int kDeviceSocket = 3;

// A packet on the device's channel has one of these.
enum class DeviceCall : uint8_t {
  kAllocate,   // bytes -> address, size
  kPin,        // bytes, with a file of memory -> address, size
  kImport,     // handle -> address, size
  kFree,       // an address from one of those three
  kNewStream,  // with the socket of the stream's channel, whose closing ends it
  kState,      // -> free bytes, other processes, readings, throttle reasons
  kUseSoftwareConversions,
};

// A packet on a stream's channel has any number of the first three, and then one of the others. So
// a batch takes one round trip.
enum class StreamCall : uint8_t {
  kCopy,     // to, from, extent
  kEnqueue,  // launch
  kForget,   // replay
  kFinish,   // -> seconds of each launch
  kRecord,   // replay, as graph, launches
  kReplay,   // replay -> seconds
};

// `translate` gives the worker's form of an address.
void PutLaunch(Packet& packet, const Launch& launch, const auto& translate) {
  packet.Put(launch.kernel, launch.bytes, launch.as_if_large, launch.tasks.size());
  for (Task task : launch.tasks) {
    for (Plane* plane : PlanesOf(task)) plane->bytes = translate(plane->bytes);
    task.result = reinterpret_cast<TaskResult*>(translate(reinterpret_cast<uint8_t*>(task.result)));
    packet.Put(task);
  }
}

inline Launch TakeLaunch(Packet& packet) {
  Launch launch{.kernel = packet.Take<Kernel>(),
                .bytes = packet.Take<int64_t>(),
                .as_if_large = packet.Take<bool>()};
  launch.tasks.resize(packet.Take<size_t>());
  for (Task& task : launch.tasks) task = packet.Take<Task>();
  return launch;
}

// Staging memory is a file that both sides map.
inline absl::StatusOr<Memory> MapShared(const File& file, int64_t bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.descriptor(), 0);
  if (address == MAP_FAILED)
    return absl::ResourceExhaustedError(ErrnoStatus(errno, "mapping staging memory").message());
  return Memory{{static_cast<uint8_t*>(address), [bytes](uint8_t* start) { munmap(start, bytes); }},
                bytes};
}

}  // namespace quantd::worker
