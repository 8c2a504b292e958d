#include "client/connection.h"

#include <algorithm>
#include <random>
#include <thread>

#include "base/status_macros.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"

namespace quantd {
namespace {

using std::chrono::milliseconds;

constexpr std::chrono::seconds kConnectTimeout(10);

grpc::ChannelArguments ChannelArguments() {
  grpc::ChannelArguments arguments;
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

absl::StatusOr<std::unique_ptr<Connection>> Connection::Open(const std::string& address,
                                                             int channels) {
  if (address.find(':') == std::string::npos)
    return Invalid("\"", address, "\" is not an address; give HOST:PORT or unix:PATH");
  std::unique_ptr<Connection> connection(new Connection());
  connection->address_ = address;
  for (int i = 0; i < std::max(channels, 1); ++i) {
    connection->stubs_.push_back(v1::QuantService::NewStub(grpc::CreateCustomChannel(
        address, grpc::InsecureChannelCredentials(), ChannelArguments())));
  }
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kConnectTimeout);
  const grpc::Status status = connection->stub().GetInfo(&context, {}, &connection->info_);
  if (status.ok()) return connection;
  // gRPC's text ends with the cause.
  const std::string text = status.error_message();
  const size_t cause = text.rfind(": ");
  return absl::UnavailableError(
      absl::StrCat("cannot reach a daemon at ", address, ": ",
                   cause == std::string::npos ? text : text.substr(cause + 2)));
}

absl::StatusOr<Fleet> Fleet::Open(const std::vector<std::string>& addresses, int channels) {
  if (addresses.empty()) return Invalid("no daemon's address was given");
  Fleet fleet;
  for (const std::string& address : addresses) {
    QD_ASSIGN_OR_RETURN(fleet.connections_.emplace_back(), Connection::Open(address, channels));
  }
  return fleet;
}

int64_t Fleet::losses() const {
  int64_t losses = 0;
  for (const auto& connection : connections_) losses += connection->losses_;
  return losses;
}

absl::Status Fleet::Call(const std::function<absl::Status(v1::QuantService::Stub&)>& call,
                         milliseconds patience) const {
  const auto give_up = std::chrono::steady_clock::now() + patience;
  milliseconds pause(2);
  for (size_t losses = 0;;) {
    Connection& chosen = **std::ranges::min_element(
        connections_, {}, [](const auto& c) { return std::pair<bool, int>(c->lost_, c->calls_); });
    ++chosen.calls_;
    const absl::Status status = call(chosen.stub(chosen.next_slot_++));
    --chosen.calls_;
    chosen.lost_ = absl::IsUnavailable(status) || (chosen.lost_ && !status.ok());
    if (absl::IsUnavailable(status)) {
      ++chosen.losses_;
      if (++losses < connections_.size()) continue;
      return About("lost the daemon at " + chosen.address_, status);
    }
    if (!absl::IsResourceExhausted(status)) return status;
    if (std::chrono::steady_clock::now() > give_up) return About(chosen.address_, status);
    thread_local std::minstd_rand random(std::random_device{}());
    std::this_thread::sleep_for(pause * std::uniform_real_distribution(0.5, 1.5)(random));
    pause = std::min(pause * 2, milliseconds(500));
  }
}

}  // namespace quantd
