// What a client does about each failure, how long it waits, and how large it makes its calls.
// Python's _policy.py says the same, and tests/data/clients.json holds both to it.
#pragma once

#include <chrono>
#include <cstdint>
#include <string_view>

#include "absl/status/status.h"

namespace quantd {

enum class Remedy : uint8_t {
  // The daemon is busy: back off, and send the call again.
  kWait,
  // Bytes were spoiled on their way: send the call again, up to kMaxSends times in all.
  kResend,
  // The fault is this daemon's, or the connection's: give the call to another.
  kMove,
  // No daemon would do better. The job ends, and its finished files are kept for a rerun.
  kEnd,
  // The source's data is at fault, so no rerun can use the finished files.
  kDiscard,
};

// `failure` is not a cancellation that the caller asked for.
Remedy RemedyFor(const absl::Status& failure);

// The oldest release of the daemon that a client works with.
inline constexpr std::string_view kOldestDaemon = "0.2.0";
bool IsTooOld(std::string_view version);

inline constexpr int kMaxSends = 3;
inline constexpr std::chrono::seconds kConnectTime(5);
// The default for how long a call backs off.
inline constexpr std::chrono::seconds kBusyTime(120);
// The default for how long a call waits once every daemon is out of reach.
inline constexpr std::chrono::seconds kReconnectTime(60);
// The same where waiting longer cannot help. A daemon that is short of memory closes connections,
// and takes them again a moment later.
inline constexpr std::chrono::seconds kShortReconnectTime(3);
// A call to a daemon that has vanished or frozen fails after the sum of these.
inline constexpr std::chrono::seconds kPingInterval(10), kPingTimeout(20);
// For which a daemon may be out of reach of a call about a job, and of a client that follows one.
inline constexpr std::chrono::seconds kJobCallTime(60), kJobWatchTime(600);
// The default for the size of a message's larger side.
inline constexpr int64_t kSlabBytes = 2 << 20;

struct CallSize {
  int64_t slab_bytes = kSlabBytes;
  int64_t items = INT64_MAX;

  // Narrowed to a daemon's limits, with room for slabs that are several times the usual size, and
  // for several calls at once.
  CallSize Within(int64_t message_bytes, int64_t queued_bytes, int64_t items_per_request) const;
};

}  // namespace quantd
