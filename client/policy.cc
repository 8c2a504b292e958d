#include "client/policy.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "base/source_fault.h"

namespace quantd {

bool IsTooOld(std::string_view version) {
  return strverscmp(std::string(version).c_str(), std::string(kOldestDaemon).c_str()) < 0;
}

Remedy RemedyFor(const absl::Status& failure) {
  if (IsSourceFault(failure)) return Remedy::kDiscard;
  switch (failure.code()) {
    case absl::StatusCode::kResourceExhausted:
      return Remedy::kWait;
    case absl::StatusCode::kDataLoss:
      return Remedy::kResend;
    case absl::StatusCode::kUnavailable:
    // gRPC cancels the calls that reach a daemon as it shuts down.
    case absl::StatusCode::kCancelled:
    // A stream that broke, or a fault of the daemon's own host.
    case absl::StatusCode::kUnknown:
    case absl::StatusCode::kInternal:
      return Remedy::kMove;
    default:
      return Remedy::kEnd;
  }
}

CallSize CallSize::Within(int64_t message_bytes, int64_t queued_bytes,
                          int64_t items_per_request) const {
  // Besides its buffers, an item takes room in the message, most of it for paths, and in the
  // budget.
  return {std::min({slab_bytes, message_bytes / 8, queued_bytes / 32}),
          std::min({items, items_per_request, message_bytes >> 13, queued_bytes >> 14})};
}

}  // namespace quantd
