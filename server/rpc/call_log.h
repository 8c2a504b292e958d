// The accounts of one call: its metrics, and a line in the log if it failed or was slow.
#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "grpcpp/server_context.h"
#include "server/engine/metrics.h"

namespace quantd {

struct LogOptions {
  bool enabled = true;
  double slow_seconds = 5;
};

// Names the call's connection. Connections to a Unix socket share a name, unless they give one.
std::string ConnectionOf(const grpc::ServerContextBase& context);

// Names the call's client, which is its connection unless it gives a name.
std::string ClientOf(const grpc::ServerContextBase& context);

inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

class CallLog {
 public:
  // `context` must outlive End.
  CallLog(Metrics& metrics, const LogOptions& options, std::string_view rpc,
          const grpc::ServerContextBase& context)
      : metrics_(metrics), options_(options), rpc_(rpc), context_(context) {}

  void NoteFailedItem(const absl::Status& status);
  // A stream lasts as long as its client likes, and is never slow.
  void End(const absl::Status& status, bool stream = false);

 private:
  Metrics& metrics_;
  const LogOptions options_;
  const std::string_view rpc_;
  const grpc::ServerContextBase& context_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  int failed_items_ = 0;
  absl::Status first_failure_;
};

}  // namespace quantd
