#include "client/cli/daemons.h"

#include <filesystem>

#include "base/program.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

std::string NewSocketAddress() {
  std::error_code error;
  fs::path folder = fs::absolute(fs::temp_directory_path(error), error);
  // A socket's path has about a hundred bytes, and gRPC reads it as a URI.
  if (error || folder.native().size() > 60 ||
      folder.native().find_first_of("%?# ") != std::string::npos)
    folder = "/tmp";
  return absl::StrCat("unix:", (folder / "quantd-").native(), UniqueSuffix(), ".sock");
}

absl::StatusOr<Subprocess> StartDaemon(const std::string& address, const DaemonFlags& flags,
                                       const std::vector<std::string>& data_roots) {
  std::vector<std::string> arguments = {
      SiblingProgram("server/quantd"), "--listen",          address,   "--socket-mode=600",
      "--metrics-listen=off",          "--grace-seconds=0", "--quiet", "--no-request-log"};
  if (!flags.devices.empty()) arguments.push_back("--devices=" + flags.devices);
  for (const std::string& root : data_roots) arguments.push_back("--data-root=" + root);
  QD_ASSIGN_OR_RETURN(Subprocess daemon,
                      About("cannot start a private daemon", Subprocess::Start(arguments)));
  while (const std::optional<std::string> line = daemon.ReadLine()) {
    if (line->starts_with("ready ")) return daemon;
  }
  // It has said why on stderr.
  return absl::Status(
      daemon.Wait() == 2 ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kUnavailable,
      "the private daemon did not start");
}

}  // namespace

absl::StatusOr<Servers> Servers::Find(const DaemonFlags& flags,
                                      const std::vector<std::string>& data_roots) {
  QD_RETURN_IF_ERROR(FitResourceLimits());
  if (!flags.servers.empty()) {
    if (flags.devices.empty()) return Servers{std::nullopt, flags.servers};
    return Invalid(
        "--devices is for a private daemon, and cannot go with --server or QUANTD_SERVER");
  }
  const std::string address = NewSocketAddress();
  QD_ASSIGN_OR_RETURN(Subprocess daemon, StartDaemon(address, flags, data_roots));
  return Servers{std::move(daemon), {address}};
}

absl::StatusOr<Daemons> Daemons::Open(const DaemonFlags& flags,
                                      const std::vector<std::string>& data_roots,
                                      const decltype(ClientOptions::on_waiting)& on_waiting) {
  QD_ASSIGN_OR_RETURN(Servers servers, Servers::Find(flags, data_roots));
  // Nothing starts a private daemon again.
  const std::chrono::seconds reconnect =
      servers.private_daemon ? kShortReconnectTime : std::chrono::seconds(flags.reconnect_seconds);
  QD_ASSIGN_OR_RETURN(
      Client client,
      Client::Connect({.servers = servers.addresses,
                       .credentials = flags.credentials,
                       .patience = std::max(reconnect, kBusyTime),
                       .reconnect = reconnect,
                       .on_waiting = servers.private_daemon ? nullptr : on_waiting}));
  return Daemons{std::move(servers.private_daemon), std::move(client)};
}

std::vector<NamedLocation> DaemonFlags::Files() const {
  return {{"--token-file", credentials.token_file},
          {"--tls-ca", credentials.tls_ca},
          {"--tls-cert", credentials.tls_cert},
          {"--tls-key", credentials.tls_key}};
}

}  // namespace quantd
