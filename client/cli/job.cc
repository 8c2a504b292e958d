// Runs a checkpoint job under signals, and prints what it says: for people, or as events.

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <iostream>
#include <iterator>

#include "base/printable.h"
#include "base/status_macros.h"
#include "client/checkpoint/job/run_job.h"
#include "client/checkpoint/storage/hub_request.h"
#include "client/checkpoint/storage/s3_store.h"
#include "client/cli/commands.h"
#include "client/cli/progress.h"
#include "google/protobuf/util/json_util.h"

namespace quantd {
namespace {

std::atomic<bool> interrupted = false;

// The first signal lets the job clear up, and a second ends the process.
void CatchInterrupts() {
  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) { interrupted = true; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
  // Under nohup it stays ignored.
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
  // A write over a limit on file size, or to a pipe that nobody reads, then fails as any other may.
  for (const int signal : {SIGXFSZ, SIGPIPE}) std::signal(signal, SIG_IGN);
}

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

class Printer final : public Observer {
 public:
  explicit Printer(bool json_progress) : bar_(json_progress) {}

  void OnStage(const v1::JobStage& stage) override {
    const bool bytes =
        stage.kind() == v1::JobStage::KIND_WRITE || stage.kind() == v1::JobStage::KIND_MEASURE;
    bar_.Restart(stage.total(), bytes);
    if (stage.kind() == v1::JobStage::KIND_FETCH)
      std::cerr << "Fetching " << stage.subject() << " from Hugging Face\n";
  }
  void OnProgress(int64_t more) override { bar_.Add(more); }
  void OnWarning(std::string_view warning) override {
    bar_.EndLine();
    Warn(warning);
  }
  bool ShouldStop() override { return interrupted; }

 private:
  ProgressBar bar_;
};

// A proto's strings must be UTF-8, and a file's name need not be.
std::string AsUtf8(std::string_view text) { return Json::parse(Dump(Json(text))); }

class EventWriter final : public Observer {
 public:
  void OnStage(const v1::JobStage& stage) override {
    v1::JobEvent event;
    *event.mutable_stage() = stage;
    const MutexLock lock(mutex_);
    done_ = 0, total_ = stage.total();
    Write(event);
  }

  void OnProgress(int64_t more) override {
    const MutexLock lock(mutex_);
    done_ = std::min(done_ + more, total_);
    const auto now = std::chrono::steady_clock::now();
    if (more <= 0 || (done_ < total_ && now - told_ < std::chrono::milliseconds(100))) return;
    told_ = now;
    v1::JobEvent event;
    event.mutable_progress()->set_done(done_);
    event.mutable_progress()->set_total(total_);
    Write(event);
  }

  void OnWarning(std::string_view warning) override {
    v1::JobEvent event;
    event.set_warning(AsUtf8(Printable(warning)));
    const MutexLock lock(mutex_);
    Write(event);
  }

  // The job is its reader's, and ends with that.
  bool ShouldStop() override { return interrupted || unread_ || getppid() != parent_; }

  absl::Status End(const absl::StatusOr<Report>& report) {
    const absl::Status status = report.ok() ? report->status : report.status();
    v1::JobEvent event;
    v1::JobResult& result = *event.mutable_result();
    result.set_code(status.raw_code());
    result.set_message(
        AsUtf8(IsInLines(status) ? std::string(status.message()) : Printable(status.message())));
    if (report.ok()) result.set_report(report->json);
    const MutexLock lock(mutex_);
    Write(event);
    return status;
  }

 private:
  void Write(const v1::JobEvent& event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::string line;
    if (!google::protobuf::util::MessageToJsonString(event, &line).ok() ||
        !(std::cout << line << '\n'
                    << std::flush))
      unread_ = true;
  }

  const pid_t parent_ = getppid();
  std::atomic<bool> unread_ = false;
  Mutex mutex_;
  int64_t done_ ABSL_GUARDED_BY(mutex_) = 0, total_ ABSL_GUARDED_BY(mutex_) = 0;
  std::chrono::steady_clock::time_point told_ ABSL_GUARDED_BY(mutex_);
};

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
