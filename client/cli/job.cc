// Runs a checkpoint job in this process.

#include <unistd.h>

#include <iostream>
#include <iterator>

#include "absl/time/clock.h"
#include "base/hub_names.h"
#include "base/status_macros.h"
#include "client/checkpoint/job/run_job.h"
#include "client/checkpoint/storage/s3_store.h"
#include "client/cli/commands.h"
#include "client/cli/observers.h"
#include "client/cli/signals.h"
#include "google/protobuf/util/json_util.h"

namespace quantd {
namespace {

std::vector<NamedLocation> CredentialFiles(const DaemonFlags& flags) {
  std::vector<NamedLocation> files = flags.Files();
  const auto add = [&](const char* role, const std::string& path) {
    if (access(path.c_str(), F_OK) == 0) files.push_back({role, path});
  };
  add("Hugging Face's token", HubTokenFile());
  for (const std::string& path : AwsSettingsFiles()) add("a file of AWS settings", path);
  return files;
}

absl::StatusOr<Report> RunWith(const DaemonFlags& flags, const v1::JobSpec& spec,
                               Observer& observer) {
  const auto on_waiting = [&](const std::string& address) {
    observer.OnWarning(absl::StrCat("the daemon at ", address, " is out of reach; waiting up to ",
                                    flags.reconnect_seconds, " s (--reconnect-seconds)"));
  };
  // Fetching and calibrating can come between the check and the first cast.
  bool checked = false;
  const auto open = [&](const std::vector<std::string>& roots) {
    const absl::Time give_up = absl::Now() + absl::Seconds(checked ? flags.reconnect_seconds : 0);
    for (bool told = false;; absl::SleepFor(absl::Milliseconds(500))) {
      absl::StatusOr<Daemons> opened = Daemons::Open(flags, roots, on_waiting);
      if (!absl::IsUnavailable(opened.status()) || absl::Now() >= give_up || CaughtSignal() != 0)
        return opened;
      if (!std::exchange(told, true)) on_waiting(flags.servers[0]);
    }
  };
  const auto connect =
      [&](const std::vector<std::string>& roots) -> absl::StatusOr<std::shared_ptr<const Client>> {
    QD_ASSIGN_OR_RETURN(Daemons opened, open(roots));
    const auto daemons = std::make_shared<Daemons>(std::move(opened));
    for (const absl::Status& status : daemons->client.fleet().unreached())
      observer.OnWarning(status.message());
    return std::shared_ptr<const Client>(daemons, &daemons->client);
  };
  const Resources resources{.connect = connect,
                            // A private daemon would take seconds to start.
                            .check_daemons =
                                [&] {
                                  checked = !flags.servers.empty();
                                  return checked ? Daemons::Open(flags).status() : absl::OkStatus();
                                },
                            .open_store = OpenS3Store,
                            .cpu_only = flags.devices.starts_with("cpu"),
                            .files = CredentialFiles(flags)};
  CatchInterrupts();
  return RunJob(spec, resources, observer);
}

}  // namespace

absl::Status RunAndPrint(const CommonFlags& common, const v1::JobSpec& spec) {
  const auto run = [&] {
    Printer printer(common.json_progress);
    return RunWith(common.daemons, spec, printer);
  };
  QD_ASSIGN_OR_RETURN(const Report report, run());
  std::cout << (common.json ? report.json : report.text);
  return report.status;
}

absl::Status RunSpec(const CommonFlags& common) {
  EventWriter events;
  v1::JobSpec spec;
  const std::string text(std::istreambuf_iterator<char>(std::cin), {});
  if (const absl::Status status = google::protobuf::util::JsonStringToMessage(text, &spec);
      !status.ok())
    return events.End(Invalid("standard input is not a JobSpec: ", status.message()));
  return events.End(RunWith(common.daemons, spec, events));
}

}  // namespace quantd
