#include "client/connection.h"

#include <algorithm>
#include <optional>
#include <random>
#include <thread>
#include <tuple>

#include "absl/strings/str_split.h"
#include "base/address.h"
#include "base/status_macros.h"
#include "base/thread_pool.h"
#include "client/interruption.h"
#include "client/policy.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "proto/metadata.h"

namespace quantd {
namespace {

using std::chrono::milliseconds;
using Clock = std::chrono::steady_clock;

constexpr Clock::time_point kNotLost;
constexpr int kMaxGreetingsAtOnce = 256;

std::mt19937_64& Random() {
  thread_local std::mt19937_64 random(uint64_t{std::random_device{}()} << 32 |
                                      std::random_device{}());
  return random;
}

std::string NewId() { return absl::StrCat(absl::Hex(Random()(), absl::kZeroPad16)); }

absl::Status CannotReach(const std::string& address, const grpc::Status& status, bool tls) {
  if (status.error_code() == grpc::StatusCode::UNAUTHENTICATED)
    return Invalid(address, ": ", status.error_message(), "; see --token-file");
  const char* guard = tls ? "need a client certificate (--tls-cert), " : "need TLS (--tls-ca), ";
  return absl::UnavailableError(absl::StrCat(
      "cannot reach a daemon at ", address, ": ", status.error_message(),
      "; if it is running, it may ", IsUnixAddress(address) ? "" : absl::StrCat(guard, "or "),
      "be at its --max-connections"));
}

absl::Status GiveUp(const std::string& address, const absl::Status& status) {
  if (!absl::IsUnavailable(status) && !absl::IsCancelled(status)) return About(address, status);
  return absl::UnavailableError(
      absl::StrCat("lost the daemon at ", address, ": ", status.message()));
}

grpc::ChannelArguments ChannelArguments(const std::string& server_name) {
  grpc::ChannelArguments arguments;
  if (!server_name.empty()) arguments.SetSslTargetNameOverride(server_name);
  arguments.SetMaxReceiveMessageSize(-1);
  // Otherwise channels to one address share one connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // gRPC's own retries keep a copy of every request.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, milliseconds(kPingInterval).count());
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, milliseconds(kPingTimeout).count());
  arguments.SetInt("grpc.http2.ping_timeout_ms", milliseconds(kPingTimeout).count());
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // The default lets the pause between tries to connect grow to two minutes.
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000);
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
  context_.AddMetadata(kClientKey, connection.name_);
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
    const auto channel =
        grpc::CreateCustomChannel(address, security, ChannelArguments(credentials.tls_server_name));
    connection->stubs_.push_back(v1::QuantService::NewStub(channel));
    if (i == 0) connection->channel_ = channel;
  }
  Call call(*connection);
  call.context()->set_deadline(std::chrono::system_clock::now() + kConnectTime);
  const grpc::Status status = call.stub().GetInfo(call.context(), {}, &connection->info_);
  if (!status.ok()) return CannotReach(address, status, credentials.UsesTls(address));
  if (!IsTooOld(connection->info_.version())) return connection;
  return Invalid("the daemon at ", address, ", quantd ", connection->info_.version(),
                 ", is too old for this client, which needs ", kOldestDaemon, " or later");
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
  std::vector<absl::StatusOr<std::unique_ptr<Connection>>> opened(addresses.size());
  ThreadPool(std::min<int>(addresses.size(), kMaxGreetingsAtOnce))
      .For(std::ssize(addresses),
           [&](int64_t i) { opened[i] = Connection::Open(addresses[i], channels, credentials); });
  Fleet fleet;
  for (auto& connection : opened) {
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

// The least busy of those that are not lost, or else the one that was tried longest ago.
Connection& Fleet::Choose(const Connection* only) const {
  return **std::ranges::min_element(connections_, {}, [&](const auto& one) {
    return std::tuple(one.get() != only, one->lost_at_.load(), one->calls_.load());
  });
}

absl::Status Fleet::Send(const std::function<absl::Status(Call&)>& body, milliseconds patience,
                         const SendOptions& options) const {
  Interruption* const interruption = options.interruption;
  const Clock::time_point impatient = Clock::now() + patience;
  // Set while no daemon is left.
  std::optional<Clock::time_point> all_lost_at;
  milliseconds pause(2);
  for (int spoiled = 0;;) {
    Connection& chosen = Choose(options.only);
    Clock::time_point lost_at = chosen.lost_at_;
    ++chosen.calls_;
    Call call(chosen, chosen.next_slot_++);
    const auto cover = interruption == nullptr ? nullptr : interruption->Cover(call.context());
    const absl::Status status = call.Explain(body(call));
    --chosen.calls_;
    if (status.ok()) {
      // A daemon that drains finishes the calls that it has, and is no less lost for that.
      if (chosen.lost_at_.compare_exchange_strong(lost_at, kNotLost)) chosen.awaited_ = false;
      return status;
    }
    const Remedy remedy = RemedyFor(status);
    if (remedy == Remedy::kMove) ++chosen.losses_;
    if (interruption != nullptr) QD_RETURN_IF_ERROR(interruption->status());
    if (remedy == Remedy::kMove) {
      chosen.lost_at_ = Clock::now();
      if (Choose(options.only).lost_at_.load() == kNotLost) continue;
      if (!all_lost_at) all_lost_at = Clock::now();
      // A daemon that answers with a fault of its own has been reached.
      const bool answered = !absl::IsUnavailable(status) && !absl::IsCancelled(status);
      const milliseconds waited =
          std::chrono::duration_cast<milliseconds>(Clock::now() - *all_lost_at);
      if (waited >=
          std::min<milliseconds>(patience, answered ? kShortReconnectTime : options.reconnect))
        return GiveUp(chosen.address_, status);
      if (waited > std::chrono::seconds(1) && options.on_waiting && !chosen.awaited_.exchange(true))
        options.on_waiting(chosen.address_);
    } else if (remedy == Remedy::kWait) {
      all_lost_at.reset();
      if (Clock::now() > impatient) return GiveUp(chosen.address_, status);
    } else if (remedy != Remedy::kResend || ++spoiled == kMaxSends) {
      return status;
    }
    std::this_thread::sleep_for(pause * std::uniform_real_distribution(0.5, 1.5)(Random()));
    pause = std::min(pause * 2, milliseconds(500));
  }
}

}  // namespace quantd
