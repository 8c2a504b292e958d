#include "client/connection.h"

#include <algorithm>
#include <random>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/address.h"
#include "base/status_macros.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "proto/metadata.h"

namespace quantd {
namespace {

using std::chrono::milliseconds;

constexpr std::chrono::seconds kConnectTimeout(10);
// A daemon that is short of memory closes connections, and takes them again a moment later.
constexpr std::chrono::seconds kReconnectTime(3);

constexpr int kMaxCorruptions = 3;

std::mt19937_64& Random() {
  thread_local std::mt19937_64 random(uint64_t{std::random_device{}()} << 32 |
                                      std::random_device{}());
  return random;
}

std::string NewId() { return absl::StrCat(absl::Hex(Random()(), absl::kZeroPad16)); }

absl::Status CannotReach(const std::string& address, const grpc::Status& status, bool tls) {
  if (status.error_code() == grpc::StatusCode::UNAUTHENTICATED)
    return Invalid(address, ": ", status.error_message(), "; see --token-file");
  // gRPC's text ends with the cause, but for a failed handshake.
  const std::string text = status.error_message();
  const bool handshake = absl::StrContainsIgnoreCase(text, "handshake");
  const size_t start = handshake ? text.find("andshake") - 1 : text.rfind(": ") + 2;
  const bool dropped = absl::StrContainsIgnoreCase(text, "closed") ||
                       absl::StrContains(text, "reset") || absl::StrContains(text, "pipe");
  return absl::UnavailableError(absl::StrCat(
      "cannot reach a daemon at ", address, ": ",
      start > 1 && start < text.size() ? text.substr(start) : text,
      !dropped ? ""
               : absl::StrCat("; it may need ",
                              tls ? "a client certificate (--tls-cert)" : "TLS (--tls-ca)",
                              ", or be at its --max-connections")));
}

grpc::ChannelArguments ChannelArguments(const std::string& server_name) {
  grpc::ChannelArguments arguments;
  if (!server_name.empty()) arguments.SetSslTargetNameOverride(server_name);
  arguments.SetMaxReceiveMessageSize(-1);
  // Otherwise channels to one address share one connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // gRPC's own retries keep a copy of every request.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // A call to a daemon that has vanished fails in about half a minute.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20000);
  arguments.SetInt("grpc.http2.ping_timeout_ms", 20000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return arguments;
}

}  // namespace

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

absl::Status FromItemError(const v1::ItemError& error) {
  return {static_cast<absl::StatusCode>(error.code()), error.message()};
}

Call::Call(const Connection& connection, size_t slot)
    : connection_(connection), stub_(connection.stub(slot)), id_(NewId()) {
  context_.AddMetadata(kRequestIdKey, id_);
  if (IsUnixAddress(connection.address_))
    context_.AddMetadata(kConnectionKey,
                         absl::StrCat(connection.name_, "-", slot % connection.stubs_.size()));
  if (connection.token_ == nullptr) return;
  if (const std::vector<std::string> tokens = connection.token_->Tokens(); !tokens.empty())
    context_.AddMetadata(kAuthorizationKey, "Bearer " + tokens[0]);
}

absl::Status Call::Explain(const absl::Status& status) const {
  if (status.ok()) return status;
  std::string text(status.message());
  if (absl::IsUnimplemented(status)) {
    text = absl::StrCat("the daemon at ", connection_.address_, ", quantd ",
                        connection_.info_.version(), ", is too old for this call",
                        text.empty() ? "" : ": ", text);
  }
  return {status.code(), absl::StrCat(text, " (request ", id_, ")")};
}

absl::StatusOr<std::unique_ptr<Connection>> Connection::Open(const std::string& address,
                                                             int channels,
                                                             const Credentials& credentials) {
  if (!IsUnixAddress(address) && !HasPort(address))
    return Invalid("\"", address, "\" is not an address; give HOST:PORT or unix:PATH");
  std::unique_ptr<Connection> connection(new Connection());
  connection->address_ = address;
  connection->name_ = NewId();
  if (!credentials.token_file.empty() && !IsUnixAddress(address)) {
    QD_ASSIGN_OR_RETURN(connection->token_, TokenFile::Open(credentials.token_file));
  }
  QD_ASSIGN_OR_RETURN(const auto security, credentials.ForChannel(address));
  for (int i = 0; i < std::max(channels, 1); ++i) {
    connection->stubs_.push_back(v1::QuantService::NewStub(grpc::CreateCustomChannel(
        address, security, ChannelArguments(credentials.tls_server_name))));
  }
  Call call(*connection);
  call.context()->set_deadline(std::chrono::system_clock::now() + kConnectTimeout);
  const grpc::Status status = call.stub().GetInfo(call.context(), {}, &connection->info_);
  if (status.ok()) return connection;
  return CannotReach(address, status, credentials.UsesTls(address));
}

absl::Status Connection::CheckFormat(std::string_view name) const {
  const std::pair<std::string_view, std::string_view> parts = absl::StrSplit(name, ':');
  for (const v1::FormatDescription& format : info_.formats()) {
    if (format.name() == parts.first &&
        (parts.second.empty() || std::ranges::count(format.rules(), parts.second) > 0))
      return absl::OkStatus();
  }
  return Invalid("the daemon at ", address_, ", quantd ", info_.version(), ", is too old to have ",
                 name);
}

absl::StatusOr<Fleet> Fleet::Open(const std::vector<std::string>& addresses, int channels,
                                  const Credentials& credentials) {
  if (addresses.empty()) return Invalid("no daemon's address was given");
  Fleet fleet;
  for (const std::string& address : addresses) {
    auto connection = Connection::Open(address, channels, credentials);
    if (absl::IsUnavailable(connection.status())) {
      fleet.unreached_.push_back(connection.status());
      continue;
    }
    QD_ASSIGN_OR_RETURN(fleet.connections_.emplace_back(), std::move(connection));
  }
  if (fleet.connections_.empty()) return fleet.unreached_.front();
  return fleet;
}

int64_t Fleet::losses() const {
  int64_t losses = 0;
  for (const auto& connection : connections_) losses += connection->losses_;
  return losses;
}

absl::Status Fleet::Send(const std::function<absl::Status(Call&)>& body,
                         milliseconds patience) const {
  using Clock = std::chrono::steady_clock;
  Clock::time_point give_up = Clock::now() + patience;
  milliseconds pause(2);
  int corruptions = 0;
  for (size_t losses = 0;;) {
    Connection& chosen = **std::ranges::min_element(
        connections_, {}, [](const auto& c) { return std::pair<bool, int>(c->lost_, c->calls_); });
    ++chosen.calls_;
    Call call(chosen, chosen.next_slot_++);
    const absl::Status status = call.Explain(body(call));
    --chosen.calls_;
    const bool lost = absl::IsUnavailable(status);
    chosen.lost_ = lost || (chosen.lost_ && !status.ok());
    if (lost) {
      ++chosen.losses_;
      if (++losses < connections_.size()) continue;
      give_up = std::min(give_up, Clock::now() + kReconnectTime);
    } else if (absl::IsDataLoss(status)) {
      if (++corruptions == kMaxCorruptions) return status;
    } else if (!absl::IsResourceExhausted(status)) {
      return status;
    }
    if (Clock::now() > give_up)
      return About((lost ? "lost the daemon at " : "") + chosen.address_, status);
    std::this_thread::sleep_for(pause * std::uniform_real_distribution(0.5, 1.5)(Random()));
    pause = std::min(pause * 2, milliseconds(500));
  }
}

}  // namespace quantd
