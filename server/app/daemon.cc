#include "server/app/daemon.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <thread>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/address.h"
#include "base/file.h"
#include "base/hub_names.h"
#include "base/landlock.h"
#include "base/program.h"
#include "base/status_macros.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"
#include "server/app/memory_bound.h"
#include "server/jobs/secrets.h"

namespace quantd {
namespace {

// A connection's further calls wait in its client, where they cost the daemon nothing.
constexpr int kMaxCallsOfConnection = 128;

// gRPC removes any socket that is in its way, so a second daemon would take the first's clients.
absl::Status CheckSocketIsFree(std::string_view path) {
  if (path.starts_with("//")) path.remove_prefix(2);
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof(address.sun_path))
    return Invalid("a socket's path must have 1 to ", sizeof(address.sun_path) - 1, " bytes");
  const std::filesystem::path folder = std::filesystem::absolute(path).parent_path();
  if (access(folder.c_str(), W_OK | X_OK) != 0) return ErrnoStatus(errno, folder);
  path.copy(address.sun_path, path.size());
  const File probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), path);
  if (connect(probe.descriptor(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) !=
      0)
    return absl::OkStatus();
  return absl::UnavailableError("another process is listening there");
}

absl::Status CheckAddress(const std::string& address, const AccessOptions& access) {
  if (std::string_view path = address; absl::ConsumePrefix(&path, "unix:"))
    return CheckSocketIsFree(path);
  return HasPort(address) ? access.Allows(address)
                          : Invalid("an address is HOST:PORT or unix:PATH");
}

// Null if a port cannot be had.
std::unique_ptr<grpc::Server> Build(grpc::ServerBuilder& builder) {
  // Otherwise a second daemon would share the port without a word.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxCallsOfConnection);
  // Connections that say nothing, or whose host has gone, give their places back.
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 20'000);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, 3'600'000);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server != nullptr)
    server->GetHealthCheckService()->SetServingStatus(v1::QuantService::service_full_name(), true);
  return server;
}

absl::Status CannotListen(std::string_view addresses) {
  return absl::UnavailableError(absl::StrCat(
      "cannot listen on ", addresses, ": the port is busy, or the address is not this host's"));
}

// Casts read a fetched model where it is, or its bytes would all pass through the job's process.
std::vector<std::string> RootsOf(const DaemonOptions& options) {
  std::vector<std::string> roots = options.data_roots;
  if (!options.jobs.allow_hub) return roots;
  std::error_code error;
  std::filesystem::create_directories(HubCache(), error);
  if (!error) roots.push_back(HubCache() + ":ro");
  return roots;
}

// What no client may read or write, even within a data root.
std::vector<std::string> SecretsOf(const DaemonOptions& options) {
  std::vector<std::string> paths = CredentialPaths();
  const AccessOptions& access = options.access;
  paths.insert(paths.end(), {access.tls_key, access.token_file});
  if (!options.jobs.state_dir.empty()) paths.push_back(JobStore::FolderIn(options.jobs.state_dir));
  std::erase(paths, "");
  for (std::string& path : paths) path = std::filesystem::absolute(path);
  return paths;
}

}  // namespace

absl::Status DaemonOptions::Check() const {
  for (const std::string& address : listen)
    QD_RETURN_IF_ERROR(About("--listen " + address, CheckAddress(address, access)));
  if (access.any() && std::ranges::all_of(listen, IsUnixAddress))
    return Invalid("TLS and tokens guard TCP addresses, and --listen has none; see --socket-mode");
  if (std::isnan(limits.max_kernel_seconds + limits.max_response_seconds + logging.slow_seconds))
    return Invalid("a count of seconds must be a number");
  if (host_name.size() > 255 || !std::ranges::all_of(host_name, absl::ascii_isgraph))
    return Invalid("--host-name takes up to 255 ASCII characters, with no space");
  if (metrics_listen != "off" && !HasPort(metrics_listen))
    return Invalid("--metrics-listen takes HOST:PORT or off");
  if (!health_listen.empty() && !HasPort(health_listen))
    return Invalid("--health-listen takes HOST:PORT");
  if (jobs.state_dir.empty() && (jobs.allow_hub || !jobs.allow_bucket.empty()))
    return Invalid("--allow-hub and --allow-bucket are for jobs, which need --state-dir");
  for (const std::string& prefix : jobs.allow_bucket) {
    if (!prefix.starts_with("s3://"))
      return Invalid("--allow-bucket takes s3://BUCKET/PREFIX, not ", prefix);
  }
  QD_RETURN_IF_ERROR(About("--allow-bucket", Reach::Of({jobs.allow_bucket}).status()));
  return absl::OkStatus();
}

Daemon::Daemon(const DaemonOptions& options, DeviceSet devices, DataRoots roots)
    : on_lost_(options.on_lost),
      engine_(std::move(devices), std::move(roots), options.limits),
      service_(engine_, options.host_name, options.logging, options.access.files_over_tcp()),
      job_service_(engine_.metrics(), options.logging, options.access.files_over_tcp()) {}

Daemon::~Daemon() {
  Stop(std::chrono::seconds(0));
  engine_.WhenNoDeviceIsLeft(nullptr);
}

absl::StatusOr<std::unique_ptr<Daemon>> Daemon::Start(const DaemonOptions& options,
                                                      DeviceSet devices) {
  QD_RETURN_IF_ERROR(options.Check());
  QD_ASSIGN_OR_RETURN(DataRoots roots, DataRoots::Open(RootsOf(options), SecretsOf(options)));
  if ((!roots.empty() || !options.jobs.state_dir.empty()) && !options.access.files_over_tcp() &&
      std::ranges::none_of(options.listen, IsUnixAddress)) {
    LOG(WARNING)
        << "No client can use --data-root or run jobs: those need a Unix socket, --token-file, "
           "--tls-client-ca or --insecure";
  }
  std::unique_ptr<Daemon> daemon(new Daemon(options, std::move(devices), std::move(roots)));
  QD_RETURN_IF_ERROR(About("--state-dir", daemon->OpenJobs(options)));
  if (options.metrics_listen != "off")
    QD_RETURN_IF_ERROR(daemon->ServeMetrics(options.metrics_listen));
  grpc::EnableDefaultHealthCheckService(true);
  if (!options.health_listen.empty())
    QD_RETURN_IF_ERROR(daemon->ServeHealth(options.health_listen));
  QD_RETURN_IF_ERROR(daemon->ServeGrpc(options));
  if (daemon->jobs_ != nullptr) daemon->jobs_->Start();
  // Only from here until Stop may another thread reach the servers.
  daemon->engine_.WhenNoDeviceIsLeft([started = daemon.get()](const absl::Status& why) {
    started->GoUnready(/*lost=*/true);
    started->on_lost_(why);
  });
  return daemon;
}

absl::Status Daemon::OpenJobs(const DaemonOptions& options) {
  const JobOptions& jobs = options.jobs;
  if (jobs.state_dir.empty()) {
    job_service_.Serve(
        absl::FailedPreconditionError("the daemon runs no jobs; --state-dir DIR turns them on"));
    return absl::OkStatus();
  }
  // Casts need none of that, so the daemon serves on.
  if (const absl::Status status = About("the daemon runs no jobs", CheckLandlock()); !status.ok()) {
    LOG(ERROR) << status.message();
    job_service_.Serve(status);
    return absl::OkStatus();
  }
  QD_ASSIGN_OR_RETURN(const DataRoots named, DataRoots::Open(options.data_roots));
  Reach::Rules rules{named.Specs(), SecretsOf(options)};
  rules.places.insert(rules.places.end(), jobs.allow_bucket.begin(), jobs.allow_bucket.end());
  if (jobs.allow_hub) rules.hub_cache = std::filesystem::absolute(HubCache());
  QD_ASSIGN_OR_RETURN(Reach reach, Reach::Of(rules));
  const auto gpus = [this] {
    std::vector<std::string> ids;
    for (size_t index = 0; const ReadyDevice& ready : engine_.devices().devices) {
      if (!engine_.scheduler(index++).lost() && ready.info().is_gpu) ids.push_back(ready.info().id);
    }
    return ids;
  };
  QD_ASSIGN_OR_RETURN(
      jobs_, JobQueue::Open(jobs, {SiblingProgram("client/quantctl"), std::move(reach), gpus},
                            *engine_.metrics().registry()));
  job_service_.Serve(jobs_.get());
  return absl::OkStatus();
}

absl::Status Daemon::ServeMetrics(const std::string& address) {
  try {
    // A connection holds a thread until it has sent its request, so that must come soon.
    exposer_ = std::make_unique<prometheus::Exposer>(std::vector<std::string>{
        "listening_ports", address, "num_threads", "64", "request_timeout_ms", "2000"});
  } catch (const std::exception&) {
    return About("--metrics-listen", CannotListen(address));
  }
  exposer_->RegisterCollectable(engine_.metrics().registry());
  metrics_address_ = absl::StrCat(HostOf(address), ":", exposer_->GetListeningPorts().front());
  return absl::OkStatus();
}

absl::Status Daemon::ServeHealth(const std::string& address) {
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port);
  builder.SetMaxReceiveMessageSize(4096);
  builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, 256);
  builder.RegisterCallbackGenericService(&unimplemented_);
  health_server_ = Build(builder);
  health_address_ = absl::StrCat(HostOf(address), ":", port);
  return health_server_ == nullptr ? CannotListen(address) : absl::OkStatus();
}

absl::Status Daemon::ServeGrpc(const DaemonOptions& options) {
  QD_ASSIGN_OR_RETURN(const auto credentials, options.access.Credentials());
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  std::vector<int> ports(options.listen.size());
  for (size_t i = 0; i < ports.size(); ++i) {
    const std::string& address = options.listen[i];
    builder.AddListeningPort(
        address, IsUnixAddress(address) ? grpc::InsecureServerCredentials() : credentials,
        &ports[i]);
  }
  if (jobs_ != nullptr)
    builder.AddListeningPort(jobs_->ListenAddress(), grpc::InsecureServerCredentials());
  // Clients ping to find a daemon that has vanished.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5000);
  const Limits& limits = options.limits;
  builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, limits.max_connections);
  builder.SetMaxReceiveMessageSize(static_cast<int>(limits.max_message_bytes));
  grpc::ResourceQuota quota;
  quota.Resize(GrpcQuotaBytes(limits));
  builder.SetResourceQuota(quota);
  builder.RegisterService(&service_);
  builder.RegisterService(&job_service_);

  // A socket must have its mode from its first moment. Nothing else creates files yet.
  const mode_t mask = umask(~options.socket_mode & 0777);
  server_ = Build(builder);
  umask(mask);
  if (server_ == nullptr) return CannotListen(absl::StrJoin(options.listen, ", "));
  reopener_ = std::make_unique<Reopener>(quota);
  for (size_t i = 0; i < ports.size(); ++i) {
    const std::string& address = options.listen[i];
    addresses_.push_back(IsUnixAddress(address) ? address
                                                : absl::StrCat(HostOf(address), ":", ports[i]));
  }
  return absl::OkStatus();
}

void Daemon::GoUnready(bool lost) {
  // First, or a job would take the refusal of its casts for a failure of its own.
  if (jobs_ != nullptr) jobs_->Interrupt(/*crash=*/lost);
  service_.StartDraining();
  for (grpc::Server* server : {server_.get(), health_server_.get()}) {
    if (server != nullptr) server->GetHealthCheckService()->Shutdown();
  }
}

void Daemon::Stop(std::chrono::milliseconds grace) {
  if (server_ == nullptr) return;
  engine_.WhenNoDeviceIsLeft(on_lost_);
  GoUnready(/*lost=*/false);
  reopener_.reset();
  // Leases never end by themselves, so gRPC's own wait for calls would always take all the grace.
  const auto deadline = std::chrono::steady_clock::now() + grace;
  if (jobs_ != nullptr) jobs_->Stop();
  while (!service_.Drained() && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  server_->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(50));
  server_.reset();
  if (health_server_ != nullptr) health_server_->Shutdown(std::chrono::system_clock::now());
}

}  // namespace quantd
