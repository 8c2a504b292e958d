#include "server/app/program.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <iostream>
#include <thread>

#include "CLI/CLI.hpp"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/program.h"
#include "base/rows.h"
#include "base/status_macros.h"
#include "base/version.h"
#include "base/watchdog.h"
#include "server/app/daemon.h"
#include "server/app/memory_bound.h"
#include "server/worker/worker.h"

namespace quantd {
namespace {

struct Flags {
  bool stop_with_stdin = false, stop_with_parent = false;
  DaemonOptions daemon;
  std::string devices = "auto";
  int grace_seconds = 20;
  bool quiet = false;
  // The id of the device that this process is the worker of.
  std::string worker;
};

void AddLimitFlags(CLI::App& app, Limits& limits) {
  const auto count = [&](const std::string& name, int& value, const std::string& help) {
    app.add_option(name, value, help)->check(CLI::Range(1, 1 << 20))->group("Limits");
  };
  const auto size = [&](const std::string& name, int64_t& value, const std::string& help,
                        int64_t most) {
    app.add_option(name, value, help)
        ->transform(CLI::AsSizeValue(false).description(""))
        ->check(CLI::Range(int64_t{1} << 20, most).description(""))
        ->type_name("SIZE")
        ->group("Limits");
  };
  size("--max-message-bytes", limits.max_message_bytes, "The largest request or response",
       (int64_t{1} << 31) - 1);
  size("--max-queued-bytes", limits.max_queued_bytes, "Memory for calls in progress",
       int64_t{1} << 50);
  size("--max-retained-bytes", limits.max_retained_bytes,
       "Each device's memory for values that wait for their amax", int64_t{1} << 50);
  count("--max-items", limits.max_items, "Items in a request");
  count("--max-rank", limits.max_rank, "Axes of a tensor");
  count("--max-connections", limits.max_connections, "Connections at once");
  count("--max-leases", limits.max_leases, "CUDA IPC clients at once");
  count("--max-regions", limits.max_regions, "CUDA IPC regions of one client");
  size("--max-benchmark-bytes", limits.max_benchmark_bytes, "Device memory of a benchmark",
       int64_t{1} << 50);
  count("--max-benchmark-seconds", limits.max_benchmark_seconds, "The time of one Benchmark call");
  const auto seconds = [&](const std::string& name, double& value, const std::string& help) {
    app.add_option(name, value, help)->check(CLI::Range(0.1, 1e6).description(""))->group("Limits");
  };
  seconds("--max-kernel-seconds", limits.max_kernel_seconds, "After this, a GPU counts as hung");
  seconds("--max-response-seconds", limits.max_response_seconds,
          "A client's time to read a response");
}

void AddAccessFlags(CLI::App& app, AccessOptions& access) {
  const auto file = [&](const std::string& name, std::string& value, const std::string& help) {
    // An empty name, as from a variable that is not set, must not turn a guard off.
    app.add_option(name, value, help)
        ->check(CLI::ExistingFile.description(""))
        ->type_name("FILE")
        ->group("Access");
  };
  file("--tls-cert", access.tls_cert,
       "Serves TCP addresses with TLS, under this certificate chain");
  file("--tls-key", access.tls_key, "The certificate's key");
  file("--tls-client-ca", access.tls_client_ca,
       "Admits only clients with a certificate that this signed");
  file("--token-file", access.token_file,
       "Admits only calls with one of these tokens, one on each line");
  app.add_flag(
         "--insecure", access.insecure,
         "Allows addresses other than loopback, and files over TCP, open to all who reach them")
      ->group("Access");
}

void AddJobFlags(CLI::App& app, JobOptions& jobs) {
  app.add_option("--state-dir", jobs.state_dir,
                 "Runs checkpoint jobs for clients, and stores them in DIR")
      ->type_name("DIR")
      ->group("Jobs");
  app.add_flag("--allow-hub", jobs.allow_hub,
               "Lets jobs fetch models and datasets from Hugging Face, with the daemon's token")
      ->group("Jobs");
  app.add_option("--allow-bucket", jobs.allow_bucket,
                 "Lets jobs use this prefix, with the daemon's credentials; may be repeated")
      ->type_name("s3://PREFIX[:ro]")
      ->default_str("")
      ->group("Jobs");
  const auto count = [&](const std::string& name, int& value, const std::string& help) {
    app.add_option(name, value, help)->check(CLI::Range(1, 10'000))->group("Jobs");
  };
  count("--max-jobs", jobs.max_jobs, "Jobs that run at once");
  count("--max-queued-jobs", jobs.max_queued_jobs, "Jobs that wait; any more are refused");
  count("--max-finished-jobs", jobs.max_finished_jobs,
        "Records of jobs that have ended; the oldest go first");
}

void AddFlags(CLI::App& app, Flags& flags) {
  app.option_defaults()->always_capture_default();
  app.set_version_flag("--version", absl::StrCat("quantd ", kVersion));
  app.add_option("--listen", flags.daemon.listen, "HOST:PORT or unix:PATH; may be repeated")
      ->type_name("ADDR");
  app.add_option("--metrics-listen", flags.daemon.metrics_listen, "HOST:PORT of /metrics, or off")
      ->type_name("ADDR");
  app.add_option("--devices", flags.devices,
                 "auto (every GPU, or the CPU if there is none), all, cpu, cpu:N, or a list of GPU "
                 "ordinals and UUIDs");
  app.add_option("--host-name", flags.daemon.host_name,
                 "What reports call this host. The default is the system's name for it")
      ->envname("QUANTD_HOST_NAME")
      ->type_name("NAME");
  app.add_option("--worker", flags.worker)->group("");
  app.add_option("--data-root", flags.daemon.data_roots,
                 "Lets clients name files beneath DIR; may be repeated")
      ->type_name("DIR[:ro]")
      ->default_str("");
  app.add_option("--health-listen", flags.daemon.health_listen,
                 "HOST:PORT that serves only gRPC health, with no TLS, for probes")
      ->type_name("ADDR");
  app.add_option_function<std::string>(
         "--socket-mode",
         [&](const std::string& octal) {
           if (octal.empty() || octal.size() > 4 ||
               octal.find_first_not_of("01234567") != std::string::npos)
             throw CLI::ValidationError("--socket-mode takes an octal mode");
           flags.daemon.socket_mode = std::stoi(octal, nullptr, 8);
         },
         "The permissions of Unix sockets")
      ->type_name("OCTAL")
      ->default_str("660");
  app.add_option("--grace-seconds", flags.grace_seconds,
                 "How long accepted work may run after SIGTERM")
      ->check(CLI::NonNegativeNumber.description(""));
  app.add_flag("--quiet", flags.quiet, "Logs only warnings and errors");
  app.add_option("--slow-seconds", flags.daemon.logging.slow_seconds, "Logs calls that take longer")
      ->check(CLI::NonNegativeNumber.description(""));
  app.add_flag_callback(
      "--no-request-log", [&] { flags.daemon.logging.enabled = false; },
      "Logs no failed or slow calls");
  app.add_flag("--stop-with-stdin", flags.stop_with_stdin,
               "Stops when its standard input closes, as a pipe does when the parent process ends");
  app.add_flag("--stop-with-parent", flags.stop_with_parent,
               "Stops when the process that started it ends, even if a fork of that lives on");
  AddAccessFlags(app, flags.daemon.access);
  AddJobFlags(app, flags.daemon.jobs);
  AddLimitFlags(app, flags.daemon.limits);
  app.footer(
      "Example:\n  quantd --listen unix:/tmp/quantd.sock --listen 127.0.0.1:7470 --data-root "
      "/models");
}

void LogDevices(const DeviceSet& set) {
  if (!set.cpu_reason.empty()) LOG(INFO) << "Serving from the CPU, because " << set.cpu_reason;
  for (const ReadyDevice& ready : set.devices) {
    LOG(INFO) << absl::StrFormat("%s: %s (%s) passed its check, and copies %.0f GB/s",
                                 ready.info().id, ready.info().model, ready.info().driver,
                                 ready.measured_bytes_per_second / 1e9);
  }
  for (const FailedDevice& failed : set.failed)
    LOG(ERROR) << failed.why.message() << "; serving without it";
}

// A lone GPU stays in this process, which has nothing else to lose, and saves the round trips.
absl::StatusOr<DeviceSet> OpenDevices(const Flags& flags, const Platform& platform) {
  QD_ASSIGN_OR_RETURN(FoundDevices found, platform.find(flags.devices));
  if (!found.devices[0]->info().is_gpu) return ProveAll(std::move(found), platform.prove);
  // Starting CUDA and loading kernels take far longer than a batch, which the scheduler watches.
  const double max_seconds = std::max(5 * flags.daemon.limits.max_kernel_seconds, 20.0);
  if (found.devices.size() == 1) {
    Watchdog watchdog{std::chrono::duration<double>(max_seconds)};
    const Watchdog::Guard watch = watchdog.Watch([id = found.devices[0]->info().id] {
      LOG(ERROR) << id << " hangs in its check (see --max-kernel-seconds)";
      _exit(1);
    });
    return ProveAll(std::move(found), platform.prove);
  }
  for (std::unique_ptr<Device>& device : found.devices) {
    const DeviceInfo info = device->info();
    QD_ASSIGN_OR_RETURN(
        device, worker::Start({"quantd", "--worker=" + info.id, "--devices=" + flags.devices}, info,
                              max_seconds));
  }
  return ProveAll(std::move(found), platform.prove);
}

absl::Status Work(const Flags& flags, const Platform& platform) {
  prctl(PR_SET_NAME, "quantd-worker");
  QD_ASSIGN_OR_RETURN(const FoundDevices found, platform.find(flags.devices));
  for (const std::unique_ptr<Device>& device : found.devices) {
    if (device->info().id == flags.worker) worker::Serve(*device);
  }
  return absl::NotFoundError(absl::StrCat("the worker of ", flags.worker, " does not find it"));
}

absl::Status Serve(Flags& flags, const Platform& platform) {
  // Blocked before any thread starts, so that only sigwait sees them.
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM}) sigaddset(&signals, signal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  // SIGHUP asks for a reload by custom, and files are reloaded without it.
  for (const int signal : {SIGPIPE, SIGHUP, SIGXFSZ}) std::signal(signal, SIG_IGN);
  std::signal(SIGALRM, [](int /*signal*/) { _exit(1); });

  if (flags.stop_with_stdin) {
    std::thread([] {
      for (char byte = 0; TEMP_FAILURE_RETRY(read(STDIN_FILENO, &byte, 1)) > 0;) {
      }
      kill(getpid(), SIGTERM);
    }).detach();
  }
  if (flags.stop_with_parent) {
    // PR_SET_PDEATHSIG would fire when the parent's thread ends.
    std::thread([parent = getppid()] {
      while (getppid() == parent) std::this_thread::sleep_for(std::chrono::milliseconds(200));
      kill(getpid(), SIGTERM);
    }).detach();
  }
  std::atomic<bool> lost = false;
  flags.daemon.on_lost = [&lost](const absl::Status& /*why*/) {
    lost = true;
    kill(getpid(), SIGTERM);
  };
  QD_RETURN_IF_ERROR(flags.daemon.Check());
  QD_RETURN_IF_ERROR(FitResourceLimits());
  QD_ASSIGN_OR_RETURN(DeviceSet devices, OpenDevices(flags, platform));
  LogDevices(devices);
  QD_ASSIGN_OR_RETURN(const std::unique_ptr<Daemon> daemon,
                      Daemon::Start(flags.daemon, std::move(devices)));
  const MemoryTrimmer trimmer(flags.daemon.limits);
  // Scripts wait for this line, and read the ports from it.
  std::cout << "ready listen=" << absl::StrJoin(daemon->addresses(), ",") << " metrics="
            << (daemon->metrics_address().empty() ? "off" : daemon->metrics_address())
            << (daemon->health_address().empty() ? "" : " health=") << daemon->health_address()
            << '\n'
            << std::flush;

  int received = 0;
  sigwait(&signals, &received);
  LOG(INFO) << "Stopping";
  // A hung device or file system could hold the rest up for ever. SIGALRM ends the process.
  const int grace = lost ? std::min(flags.grace_seconds, 2) : flags.grace_seconds;
  alarm(grace + 5);
  daemon->Stop(std::chrono::seconds(grace));
  return lost ? absl::InternalError("stopped because no device is left") : absl::OkStatus();
}

}  // namespace

int RunDaemon(int argc, char** argv, const Platform& platform) {
  return RunProgram("quantd", [&]() -> absl::Status {
    CLI::App app("Owns a host's GPUs, and casts tensors to and from narrow formats over gRPC.",
                 "quantd");
    Flags flags;
    AddFlags(app, flags);
    QD_RETURN_IF_ERROR(RefuseEmptyArguments(argc, argv));
    try {
      app.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return error.get_exit_code() == 0 && app.exit(error) == 0 ? absl::OkStatus()
                                                                : Invalid(error.what());
    }
    absl::InitializeLog();
    absl::SetStderrThreshold(flags.quiet ? absl::LogSeverityAtLeast::kWarning
                                         : absl::LogSeverityAtLeast::kInfo);
    KeepLargeAllocations();
    AllowManyFiles();
    return flags.worker.empty() ? Serve(flags, platform) : Work(flags, platform);
  });
}

}  // namespace quantd
