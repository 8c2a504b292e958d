// --remote, and `quantctl jobs`.

#include <csignal>
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/printable.h"
#include "base/program.h"
#include "base/status_macros.h"
#include "client/checkpoint/choose/target.h"
#include "client/cli/commands.h"
#include "client/cli/observers.h"
#include "client/job_client.h"
#include "proto/job_spec.h"

namespace quantd {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kJobJsonVersion = 1;
// After Ctrl-C, for a daemon that is out of reach.
constexpr std::chrono::seconds kTimeToCancel(10);

absl::StatusOr<JobClient> Connect(const DaemonFlags& flags) {
  if (flags.servers.size() != 1)
    return Invalid("a job stays on one host, so give exactly one --server");
  if (!flags.devices.empty())
    return Invalid("--devices is for a private daemon, and cannot go with --remote");
  QD_RETURN_IF_ERROR(FitResourceLimits());
  return JobClient::Connect(flags.servers[0], flags.credentials);
}

std::string CommandFor(const std::string& action, const std::string& id,
                       const CommonFlags& common) {
  return absl::StrCat("`quantctl jobs ", action, " ", id, " --server ",
                      Quoted(common.daemons.servers[0]), "`");
}

// Another program has made it, so it is not trusted to be safe for a terminal.
std::string PrintableLines(std::string_view text) {
  std::string lines;
  for (const std::string_view line :
       absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipEmpty()))
    absl::StrAppend(&lines, Printable(line), "\n");
  return lines;
}

// Shows a job as a local one is shown, until it ends or a signal comes.
absl::StatusOr<v1::JobResult> Show(const JobClient& client, const std::string& id, bool from_start,
                                   const CommonFlags& common) {
  Printer printer(common.json_progress);
  int64_t done = 0;
  bool first = true;
  const auto show = [&](const v1::WatchJobResponse& update) {
    const v1::JobEvent& event = update.event();
    if (event.has_stage()) done = 0, printer.OnStage(event.stage());
    if (event.has_progress())
      printer.OnProgress(event.progress().done() - std::exchange(done, event.progress().done()));
    if (event.has_warning()) printer.OnWarning(event.warning());
    if (std::exchange(first, false) && update.state() == v1::Job::STATE_QUEUED &&
        !common.json_progress)
      std::cerr << "Waiting for its turn\n";
  };
  return client.Follow(id, from_start, {kJobWatchTime, [] { return CaughtSignal() != 0; }}, show);
}

absl::Status Conclude(const absl::StatusOr<v1::JobResult>& result, const std::string& id,
                      const CommonFlags& common) {
  if (absl::IsCancelled(result.status()) || absl::IsUnavailable(result.status()))
    return Appending(result.status(), absl::StrCat("; job ", id, " goes on, and ",
                                                   CommandFor("wait", id, common), " follows it"));
  QD_RETURN_IF_ERROR(result.status());
  std::cerr << PrintableLines(result->output());
  std::cout << (common.json ? result->report() : result->text());
  return InLines({static_cast<absl::StatusCode>(result->code()), result->message()});
}

absl::StatusOr<v1::JobResult> CancelAndWait(const JobClient& client, const std::string& id,
                                            std::chrono::seconds time) {
  const auto deadline = Clock::now() + time;
  // A link that has gone silent would otherwise hold it up for longer.
  const absl::Status sent =
      client.Cancel(id, {time, [&] { return Clock::now() > deadline; }}).status();
  if (absl::IsInvalidArgument(sent)) return sent;
  if (!sent.ok())
    return absl::AbortedError(
        absl::StrCat("the daemon is out of reach, so job ", id, " may not be cancelled"));
  const auto ignore = [](const v1::WatchJobResponse& /*update*/) {};
  absl::StatusOr<v1::JobResult> result = client.Follow(id, /*from_start=*/false, {time}, ignore);
  if (result.ok()) return result;
  return absl::AbortedError(
      absl::StrCat("job ", id, " is being cancelled, but: ", result.status().message()));
}

Config AsJson(const v1::Job& job) {
  Config json = {{"version", kJobJsonVersion},     {"id", job.id()},
                 {"state", WordFor(job.state())},  {"command", job.command()},
                 {"request_id", job.request_id()}, {"tries", job.tries()}};
  const auto add = [&](const char* key, const std::string& text) {
    if (!text.empty()) json[key] = text;
  };
  add("create_time", job.create_time());
  add("start_time", job.start_time());
  add("end_time", job.end_time());
  if (job.has_stage())
    json.update({{"stage", WordFor(job.stage().kind())},
                 {"done", job.progress().done()},
                 {"total", job.stage().total()}});
  add("error", job.result().message());
  add("output", job.result().output());
  if (!job.result().report().empty())
    json["report"] = Config::parse(job.result().report(), nullptr, /*allow_exceptions=*/false);
  return json;
}

// As "write 42%".
std::string StageOf(const v1::Job& job) {
  if (!job.has_stage()) return "";
  const int64_t total = job.stage().total();
  return WordFor(job.stage().kind()) +
         (total > 0 ? absl::StrCat(" ", job.progress().done() * 100 / total, "%") : "");
}

std::string AsText(const v1::Job& job) {
  std::string text;
  const auto add = [&](const char* label, const std::string& value) {
    if (!value.empty()) absl::StrAppendFormat(&text, "%-11s%s", label, PrintableLines(value));
  };
  add("Job:", job.id());
  add("Command:", Printable(job.command()));
  add("State:", WordFor(job.state()));
  add("Stage:", StageOf(job));
  add("Submitted:", job.create_time());
  add("Started:", job.start_time());
  add("Ended:", job.end_time());
  add("Tries:", job.tries() > 1 ? absl::StrCat(job.tries()) : "");
  add("Error:", job.result().message());
  add("Output:", job.result().output());
  return job.result().text().empty() ? text : text + "\n" + job.result().text();
}

absl::Status PrintList(const JobClient& client, bool as_json) {
  QD_ASSIGN_OR_RETURN(const std::vector<v1::Job> jobs, client.List());
  Config list = Config::array();
  static constexpr char kRow[] = "%-16s  %-9s  %-14s  %-20s  %s\n";
  std::string table = absl::StrFormat(kRow, "ID", "STATE", "STAGE", "SUBMITTED", "COMMAND");
  for (const v1::Job& job : jobs) {
    list.push_back(AsJson(job));
    const std::string& time = job.create_time();
    absl::StrAppendFormat(&table, kRow, job.id(), WordFor(job.state()), StageOf(job),
                          time.empty() ? "" : time.substr(0, time.find('.')) + "Z",
                          Printable(job.command()));
  }
  std::cout << (as_json ? Dump(list) : table);
  return absl::OkStatus();
}

}  // namespace

absl::Status RunRemotely(const CommonFlags& common, const RemoteFlags& flags,
                         const v1::JobSpec& spec) {
  QD_RETURN_IF_ERROR(CheckSpec(spec));
  // The daemon knows no schemes, and would find a slip only when the job's turn came.
  if (spec.has_quantize()) QD_RETURN_IF_ERROR(Target::Parse(spec.quantize()).status());
  if (const std::string command = CommandOf(CommandIn(spec)); AsUtf8(command) != command)
    return Invalid("a remote job's paths and flags must be UTF-8");
  QD_ASSIGN_OR_RETURN(const JobClient client, Connect(common.daemons));
  CatchInterrupts();
  const std::string request_id =
      flags.request_id.empty() ? UniqueSuffix() + UniqueSuffix() : flags.request_id;
  // A job that Ctrl-C meets on its way has no id yet, by which to cancel it.
  const auto given_up = [deadline = Clock::time_point::max()]() mutable {
    if (CaughtSignal() != 0) deadline = std::min(deadline, Clock::now() + kTimeToCancel);
    return Clock::now() > deadline;
  };
  const absl::StatusOr<v1::Job> job = client.Submit(spec, request_id, {.stop = given_up});
  if (absl::IsUnavailable(job.status()) || absl::IsCancelled(job.status()))
    return Appending(job.status(), "; it may have taken the job, so add --request-id " +
                                       request_id + " to send it again");
  QD_RETURN_IF_ERROR(job.status());
  const std::string& id = job->id();
  if (!flags.request_id.empty() && job->has_result())
    Warn(absl::StrCat("--request-id names job ", id,
                      ", which has ended already, so nothing is run"));
  if (flags.detach && CaughtSignal() != SIGINT) {
    std::cout << id << '\n';
    return absl::OkStatus();
  }
  if (!common.json_progress)
    std::cerr << "Job " << id << " on " << common.daemons.servers[0] << '\n';
  absl::StatusOr<v1::JobResult> result = Show(client, id, /*from_start=*/true, common);
  // A terminal that closes and a laptop that shuts down send other signals, and the job outlasts
  // those.
  if (!result.ok() && CaughtSignal() == SIGINT) {
    result = CancelAndWait(client, id, kTimeToCancel);
    if (!result.ok())
      return Appending(result.status(), "; see " + CommandFor("cancel", id, common));
    if (result->code() == 0) Warn("the job had published its output, so it is not cancelled");
  }
  return Conclude(result, id, common);
}

absl::Status RunJobs(const CommonFlags& common, const std::string& action, const std::string& id) {
  if (AsUtf8(id) != id) return Invalid("there is no job ", id);
  QD_ASSIGN_OR_RETURN(const JobClient client, Connect(common.daemons));
  if (action == "list") return PrintList(client, common.json);
  if (action == "wait") {
    CatchInterrupts();
    return Conclude(Show(client, id, /*from_start=*/false, common), id, common);
  }
  if (action == "cancel") QD_RETURN_IF_ERROR(CancelAndWait(client, id, kJobCallTime).status());
  QD_ASSIGN_OR_RETURN(const v1::Job job, client.Get(id));
  if (action == "show" || common.json) {
    std::cout << (common.json ? Dump(AsJson(job)) : AsText(job));
  } else if (job.state() == v1::Job::STATE_CANCELLED) {
    std::cout << "Job " << id << " is cancelled\n";
  } else {
    std::cout << "Job " << id << " had ended already: it is " << WordFor(job.state()) << '\n';
  }
  return absl::OkStatus();
}

}  // namespace quantd
