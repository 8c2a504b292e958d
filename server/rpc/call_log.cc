#include "server/rpc/call_log.h"

#include <algorithm>

#include "absl/log/log.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "proto/metadata.h"

namespace quantd {
namespace {

// A name that the client gave, if it is one that is safe to log.
std::string GivenName(const grpc::ServerContextBase& context, const char* key) {
  const auto found = context.client_metadata().find(key);
  if (found == context.client_metadata().end()) return "-";
  const std::string name(found->second.data(), found->second.size());
  const bool safe = !name.empty() && name.size() <= 64 && std::ranges::all_of(name, [](char c) {
    return absl::ascii_isalnum(c) || c == '-';
  });
  return safe ? name : "-";
}

}  // namespace

std::string ConnectionOf(const grpc::ServerContextBase& context) {
  const std::string peer = context.peer();
  return peer.starts_with("unix") ? "unix:" + GivenName(context, kConnectionKey) : peer;
}

std::string ClientOf(const grpc::ServerContextBase& context) {
  const std::string name = GivenName(context, kClientKey);
  return name == "-" ? ConnectionOf(context) : name;
}

void CallLog::NoteFailedItem(const absl::Status& status) {
  ++failed_items_;
  first_failure_.Update(status);
  metrics_.RecordFailedItem(rpc_, status.code());
}

void CallLog::End(const absl::Status& status, bool stream) {
  const double seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  metrics_.RecordCall(rpc_, status.code(), seconds);
  const absl::Status& failure = status.ok() ? first_failure_ : status;
  if (!options_.enabled || (failure.ok() && (stream || seconds < options_.slow_seconds))) return;
  // Clients send such a call again, so a healthy job can meet any number of these.
  if (absl::IsResourceExhausted(status) && status.message().starts_with("busy:")) {
    LOG_EVERY_N_SEC(INFO, 10) << "event=busy rpc=" << rpc_ << " count=" << COUNTER + 1
                              << " reason=\"" << status.message() << '"';
    return;
  }
  LOG(WARNING) << absl::StrFormat(
      R"(event=%s rpc=%s id=%s peer=%s seconds=%.3f failed_items=%d code=%s error="%s")",
      failure.ok() ? "slow" : "failed", rpc_, GivenName(context_, kRequestIdKey),
      ConnectionOf(context_), seconds, failed_items_, absl::StatusCodeToString(failure.code()),
      absl::Utf8SafeCHexEscape(failure.message().substr(0, 512)));
}

}  // namespace quantd
