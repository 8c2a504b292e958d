// A running daemon: the engine behind its listeners.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "grpcpp/generic/callback_generic_service.h"
#include "grpcpp/server.h"
#include "prometheus/exposer.h"
#include "server/app/reopener.h"
#include "server/engine/engine.h"
#include "server/jobs/service.h"
#include "server/rpc/access.h"
#include "server/rpc/service.h"

namespace quantd {

struct DaemonOptions {
  // Each is HOST:PORT or unix:PATH. Port 0 takes a free one.
  std::vector<std::string> listen = {"127.0.0.1:7470"};
  // HOST:PORT, or "off".
  std::string metrics_listen = "127.0.0.1:7471";
  // HOST:PORT of a port that serves only health, with no TLS. Empty for none.
  std::string health_listen;
  // What it tells clients that its host is called. Empty for the system's name.
  std::string host_name;
  std::vector<std::string> data_roots;
  AccessOptions access;
  mode_t socket_mode = 0660;
  Limits limits;
  JobOptions jobs;
  LogOptions logging;
  // Called, from any thread, when the last device is lost, and maybe again. Health is failing.
  std::function<void(const absl::Status&)> on_lost = [](const absl::Status&) {};

  // What can be refused before any device is opened.
  absl::Status Check() const;
};

class Daemon {
 public:
  static absl::StatusOr<std::unique_ptr<Daemon>> Start(const DaemonOptions& options,
                                                       DeviceSet devices);
  Daemon(const Daemon&) = delete;
  Daemon& operator=(const Daemon&) = delete;
  ~Daemon();

  // With the ports that were taken.
  const std::vector<std::string>& addresses() const { return addresses_; }
  const std::string& metrics_address() const { return metrics_address_; }
  const std::string& health_address() const { return health_address_; }
  Engine& engine() { return engine_; }

  // Fails health and refuses new work, lets accepted casts finish for up to `grace`, then cancels
  // the rest. Running jobs stop at once, and the next daemon resumes them.
  void Stop(std::chrono::milliseconds grace);

 private:
  Daemon(const DaemonOptions& options, DeviceSet devices, DataRoots roots);

  absl::Status OpenJobs(const DaemonOptions& options);
  absl::Status ServeMetrics(const std::string& address);
  absl::Status ServeGrpc(const DaemonOptions& options);
  absl::Status ServeHealth(const std::string& address);
  void GoUnready(bool lost);

  const std::function<void(const absl::Status&)> on_lost_;
  Engine engine_;
  Service service_;
  // Null if it runs none.
  std::unique_ptr<JobQueue> jobs_;
  JobService job_service_;
  // gRPC starts no server without a service.
  grpc::CallbackGenericService unimplemented_;
  std::vector<std::string> addresses_;
  std::string metrics_address_, health_address_;
  std::unique_ptr<prometheus::Exposer> exposer_;
  std::unique_ptr<grpc::Server> server_, health_server_;
  std::unique_ptr<Reopener> reopener_;
};

}  // namespace quantd
