// `quantctl run-stored`: one try at a job for the daemon that has stored it. server/jobs/process.cc
// is its peer, and writes the order that comes on stdin.

#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>

#include "base/hub_names.h"
#include "base/landlock.h"
#include "base/program.h"
#include "base/status_macros.h"
#include "client/checkpoint/job/run_job.h"
#include "client/checkpoint/storage/s3_store.h"
#include "client/cli/commands.h"
#include "client/cli/observers.h"
#include "google/protobuf/util/json_util.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

constexpr int kNiceness = 10;

// The daemon's calls come first for the CPU, and the job is the first to go if memory runs out.
absl::Status YieldToDaemon(const Json& order) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != Count(Member(order, "daemon")))
    return absl::CancelledError("the daemon has ended");
  setpriority(PRIO_PROCESS, 0, kNiceness);
  std::ofstream("/proc/self/oom_score_adj") << 1000;
  return absl::OkStatus();
}

// Reads are checked one by one, since this process must read the daemon's credentials.
absl::Status Confine(const Json& order, const Reach& reach) {
  std::vector<fs::path> folders = reach.WritableFolders();
  folders.emplace_back(Text(Member(order, "scratch")));
  if (!Text(reach.AsJson()["hub_cache"]).empty()) {
    for (const auto& [variable, cache] :
         {std::pair("HF_HUB_CACHE", HubCache()), std::pair("HF_XET_CACHE", HubPiecesCache())}) {
      std::error_code ignored;
      fs::create_directories(folders.emplace_back(fs::absolute(cache)), ignored);
      setenv(variable, folders.back().c_str(), /*replace=*/1);
    }
    setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1", /*replace=*/1);
  }
  // CUDA names its threads through /proc.
  std::vector<fs::path> devices = {"/dev/null", "/proc"};
  for (const fs::directory_entry& entry : fs::directory_iterator("/dev")) {
    if (entry.path().filename().native().starts_with("nvidia")) devices.push_back(entry);
  }
  return LimitWrites(folders, devices);
}

absl::StatusOr<Report> RunOrder(const Json& order, Observer& observer) {
  QD_RETURN_IF_ERROR(YieldToDaemon(order));
  QD_ASSIGN_OR_RETURN(const Reach reach, Reach::FromJson(Member(order, "reach")));
  QD_RETURN_IF_ERROR(Confine(order, reach));
  if (const fs::path python = Variable("QUANTD_PYTHON"); python.has_parent_path())
    setenv("QUANTD_PYTHON", fs::absolute(python).c_str(), /*replace=*/1);
  // It is empty, so no Hugging Face id passes for a path.
  const std::string temporary = Text(Member(order, "temporary"));
  if (chdir(temporary.c_str()) != 0) return ErrnoStatus(errno, temporary);
  setenv("TMPDIR", temporary.c_str(), /*replace=*/1);
  const std::string gpu = Text(Member(order, "gpu"));
  setenv("CUDA_VISIBLE_DEVICES", gpu.c_str(), /*replace=*/1);

  const auto connect = [&](const std::vector<std::string>& /*roots*/)
      -> absl::StatusOr<std::shared_ptr<const Client>> {
    QD_ASSIGN_OR_RETURN(Client client,
                        Client::Connect({.servers = {Text(Member(order, "server"))}}));
    return std::make_shared<const Client>(std::move(client));
  };
  const Resources resources{.connect = connect,
                            .open_store = OpenS3Store,
                            .cpu_only = gpu.empty(),
                            .reach = reach,
                            .journal = fs::path(Text(Member(order, "scratch"))) / "journal.json"};
  CatchInterrupts();
  if (!order.contains("spec")) return ConcludeJob(resources, observer);
  v1::JobSpec spec;
  QD_RETURN_IF_ERROR(google::protobuf::util::JsonStringToMessage(Text(order["spec"]), &spec));
  return RunJob(spec, resources, observer);
}

}  // namespace

absl::Status RunStoredJob() {
  QD_ASSIGN_OR_RETURN(const Json order,
                      ParseJsonObject(std::string(std::istreambuf_iterator<char>(std::cin), {})));
  EventWriter events;
  // Its stderr is for what the result does not say.
  events.End(RunOrder(order, events)).IgnoreError();
  return absl::OkStatus();
}

}  // namespace quantd
