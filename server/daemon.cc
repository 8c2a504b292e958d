#include "server/daemon.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <thread>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/file.h"
#include "base/status_macros.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"

namespace quantd {
namespace {

std::string HostOf(const std::string& address) { return address.substr(0, address.rfind(':')); }

bool HasPort(std::string_view address) {
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  return colon != std::string_view::npos && colon > 0 &&
         absl::SimpleAtoi(address.substr(colon + 1), &port) && port <= 65535;
}

bool IsLoopback(const std::string& host) {
  in_addr address{};
  return host == "localhost" || host == "[::1]" ||
         (inet_pton(AF_INET, host.c_str(), &address) == 1 && ntohl(address.s_addr) >> 24 == 127);
}

// gRPC removes any socket that is in its way, so a second daemon would take the first's clients.
absl::Status CheckSocketIsFree(std::string_view path) {
  if (path.starts_with("//")) path.remove_prefix(2);
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof(address.sun_path))
    return Invalid("a socket's path must have 1 to ", sizeof(address.sun_path) - 1, " bytes");
  path.copy(address.sun_path, path.size());
  const File probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), path);
  if (connect(probe.descriptor(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) !=
      0)
    return absl::OkStatus();
  return absl::UnavailableError("another process is listening there");
}

absl::Status CheckAddress(const std::string& address, bool insecure) {
  if (std::string_view path = address; absl::ConsumePrefix(&path, "unix:"))
    return CheckSocketIsFree(path);
  if (!HasPort(address)) return Invalid("an address is HOST:PORT or unix:PATH");
  if (insecure || IsLoopback(HostOf(address))) return absl::OkStatus();
  return Invalid(
      "anyone who reaches this address could use the daemon; give --insecure to allow that");
}

}  // namespace

absl::Status DaemonOptions::Check() const {
  for (const std::string& address : listen)
    QD_RETURN_IF_ERROR(About("--listen " + address, CheckAddress(address, insecure)));
  if (metrics_listen != "off" && !HasPort(metrics_listen))
    return Invalid("--metrics-listen takes HOST:PORT or off");
  return absl::OkStatus();
}

Daemon::Daemon(const DaemonOptions& options, DeviceSet devices, DataRoots roots)
    : engine_(std::move(devices), std::move(roots), options.limits,
              [this, on_lost = options.on_lost](const absl::Status& status) {
                GoUnready();
                on_lost(status);
              }),
      service_(engine_) {}

absl::StatusOr<std::unique_ptr<Daemon>> Daemon::Start(const DaemonOptions& options,
                                                      DeviceSet devices) {
  QD_RETURN_IF_ERROR(options.Check());
  QD_ASSIGN_OR_RETURN(DataRoots roots, DataRoots::Open(options.data_roots));
  std::unique_ptr<Daemon> daemon(new Daemon(options, std::move(devices), std::move(roots)));
  if (options.metrics_listen != "off")
    QD_RETURN_IF_ERROR(daemon->ServeMetrics(options.metrics_listen));
  QD_RETURN_IF_ERROR(daemon->ServeGrpc(options));
  return daemon;
}

absl::Status Daemon::ServeMetrics(const std::string& address) {
  try {
    exposer_ = std::make_unique<prometheus::Exposer>(address);
  } catch (const std::exception&) {
    return absl::UnavailableError(
        absl::StrCat("cannot serve metrics on ", address,
                     ": the port is busy or the address is not this host's"));
  }
  exposer_->RegisterCollectable(engine_.metrics().registry());
  metrics_address_ = absl::StrCat(HostOf(address), ":", exposer_->GetListeningPorts().front());
  return absl::OkStatus();
}

absl::Status Daemon::ServeGrpc(const DaemonOptions& options) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  std::vector<int> ports(options.listen.size());
  for (size_t i = 0; i < ports.size(); ++i)
    builder.AddListeningPort(options.listen[i], grpc::InsecureServerCredentials(), &ports[i]);
  // Otherwise a second daemon would share the port without a word.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Clients ping to find a daemon that has vanished.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5000);
  builder.SetMaxReceiveMessageSize(static_cast<int>(options.limits.max_message_bytes));
  builder.RegisterService(&service_);

  // A socket must have its mode from its first moment. Nothing else creates files yet.
  const mode_t mask = umask(~options.socket_mode & 0777);
  server_ = builder.BuildAndStart();
  umask(mask);
  if (server_ == nullptr) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", absl::StrJoin(options.listen, ", "),
                     ": the port is busy, or the address is not this host's"));
  }
  server_->GetHealthCheckService()->SetServingStatus(v1::QuantService::service_full_name(), true);
  for (size_t i = 0; i < ports.size(); ++i) {
    const std::string& address = options.listen[i];
    addresses_.push_back(
        address.starts_with("unix:") ? address : absl::StrCat(HostOf(address), ":", ports[i]));
  }
  return absl::OkStatus();
}

void Daemon::GoUnready() {
  service_.StartDraining();
  server_->GetHealthCheckService()->Shutdown();
}

void Daemon::Stop(std::chrono::milliseconds grace) {
  if (server_ == nullptr) return;
  GoUnready();
  // Leases never end by themselves, so gRPC's own wait for calls would always take all the grace.
  const auto deadline = std::chrono::steady_clock::now() + grace;
  while (!service_.Drained() && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  server_->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(50));
  server_.reset();
}

}  // namespace quantd
