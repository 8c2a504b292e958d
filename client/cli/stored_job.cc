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

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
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

// The job leaves the daemon's working folder, at which these may start.
void AnchorVariables() {
  for (const std::string name :
       {"QUANTD_PYTHON", "PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "XDG_CACHE_HOME", "HF_HOME",
        "HF_TOKEN_PATH", "SSL_CERT_FILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE",
        "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CA_BUNDLE"}) {
    const std::string value = Variable(name.c_str());
    // A bare name is looked for on the PATH.
    if (value.empty() || (name == "QUANTD_PYTHON" && !absl::StrContains(value, '/'))) continue;
    std::vector<std::string> paths = {value};
    if (name.ends_with("PATH")) paths = absl::StrSplit(value, ':', absl::SkipEmpty());
    for (std::string& path : paths)
      path = path.starts_with('~') ? fs::path(path) : fs::absolute(path);
    setenv(name.c_str(), absl::StrJoin(paths, ":").c_str(), /*replace=*/1);
  }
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
  AnchorVariables();
  QD_RETURN_IF_ERROR(Confine(order, reach));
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
