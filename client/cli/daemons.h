// The daemons that a command works with: those that the user named, or a private one.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/location.h"
#include "base/subprocess.h"
#include "client/client.h"

namespace quantd {

struct DaemonFlags {
  std::vector<std::string> servers;
  Credentials credentials;
  int reconnect_seconds = kReconnectTime.count();
  // For the private daemon.
  std::string devices;

  // Those that the credentials name.
  std::vector<NamedLocation> Files() const;
};

struct Servers {
  // A private daemon gets `data_roots`, and stops when this is destroyed or the process dies.
  static absl::StatusOr<Servers> Find(const DaemonFlags& flags,
                                      const std::vector<std::string>& data_roots = {});

  std::optional<Subprocess> private_daemon;
  std::vector<std::string> addresses;
};

// Those servers, with a client of them all.
struct Daemons {
  static absl::StatusOr<Daemons> Open(
      const DaemonFlags& flags, const std::vector<std::string>& data_roots = {},
      const decltype(ClientOptions::on_waiting)& on_waiting = nullptr);

  std::optional<Subprocess> private_daemon;
  Client client;
};

}  // namespace quantd
