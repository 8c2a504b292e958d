// Runs a checkpoint job in this process.

#include <unistd.h>

#include <iostream>
#include <iterator>

#include "base/hub_names.h"
#include "base/status_macros.h"
#include "client/checkpoint/job/run_job.h"
#include "client/checkpoint/storage/s3_store.h"
#include "client/cli/commands.h"
#include "client/cli/observers.h"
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
  const auto connect =
      [&](const std::vector<std::string>& roots) -> absl::StatusOr<std::shared_ptr<const Client>> {
    QD_ASSIGN_OR_RETURN(Daemons opened, Daemons::Open(flags, roots));
    const auto daemons = std::make_shared<Daemons>(std::move(opened));
    for (const absl::Status& status : daemons->client.fleet().unreached())
      observer.OnWarning(status.message());
    return std::shared_ptr<const Client>(daemons, &daemons->client);
  };
  const Resources resources{
      .connect = connect,
      // A private daemon would take seconds to start.
      .check_daemons =
          [&] { return flags.servers.empty() ? absl::OkStatus() : Daemons::Open(flags).status(); },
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
