#include "server/jobs/fate.h"

#include <algorithm>

#include "absl/log/log.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "base/location.h"

namespace quantd {
namespace {

constexpr int kMostEvents = 1000;
constexpr size_t kMostWarningBytes = 8 << 10;
constexpr int kDaemonCrashesInCompany = 3;
constexpr std::chrono::milliseconds kFirstPause(125);

void Warn(const std::string& warning, JobRecord& record) {
  v1::JobEvent event;
  event.set_warning(warning);
  AddEvent(event, record);
}

// A store or a device that has served the job so far may be back in a moment, and the job's work is
// worth keeping for that.
bool MayPass(const v1::JobResult& result, const JobRecord& record) {
  const auto code = static_cast<absl::StatusCode>(result.code());
  const auto is_work = [](const v1::JobEvent& event) {
    return event.stage().kind() > v1::JobStage::KIND_CHECK;
  };
  return code == absl::StatusCode::kCancelled ||
         (code == absl::StatusCode::kUnavailable && std::ranges::any_of(record.events(), is_work));
}

bool WritesOver(std::span<const SpecPath> writer, std::span<const SpecPath> other,
                bool (*counts)(const SpecPath&)) {
  return std::ranges::any_of(writer, [&](const SpecPath& output) {
    return output.is_output && std::ranges::any_of(other, [&](const SpecPath& path) {
             return counts(path) && path.text.starts_with(output.text);
           });
  });
}

}  // namespace

std::string Timestamp() {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone());
}

double SecondsSince(const std::string& timestamp) {
  absl::Time then;
  return absl::ParseTime(absl::RFC3339_full, timestamp, &then, nullptr)
             ? absl::ToDoubleSeconds(absl::Now() - then)
             : 0;
}

v1::JobResult ResultOf(const absl::Status& status) {
  v1::JobResult result;
  result.set_code(status.raw_code());
  result.set_message(AsUtf8(status.message()));
  return result;
}

void AddEvent(const v1::JobEvent& event, JobRecord& record) {
  auto& events = *record.mutable_events();
  v1::JobEvent added = event;
  if (event.has_stage()) {
    *record.mutable_job()->mutable_stage() = event.stage();
    record.mutable_job()->clear_progress();
  } else if (event.has_progress()) {
    *record.mutable_job()->mutable_progress() = event.progress();
    if (!events.empty() && events.rbegin()->has_progress()) events.RemoveLast();
  } else {
    if (event.warning().size() > kMostWarningBytes)
      added.set_warning(AsUtf8(event.warning().substr(0, kMostWarningBytes)) + "...");
    if (events.size() >= kMostEvents)
      added.set_warning("the job has more warnings than the daemon keeps");
    if (std::ranges::find(events, added.warning(), &v1::JobEvent::warning) != events.end()) return;
  }
  events.Add(std::move(added));
}

void BeginTry(JobRecord& record) {
  v1::Job& job = *record.mutable_job();
  job.set_state(v1::Job::STATE_RUNNING);
  if (record.has_verdict()) return;
  job.set_tries(job.tries() + 1);
  if (job.start_time().empty()) job.set_start_time(Timestamp());
}

std::chrono::milliseconds Judge(TryEnd end, JobRecord& record) {
  if (end.result && !MayPass(*end.result, record)) {
    *record.mutable_verdict() = *std::move(end.result);
  } else {
    const std::string cause = end.result ? end.result->message() : "its process " + end.how;
    record.set_crashes(record.crashes() + 1);
    LOG(WARNING) << "event=job-crashed id=" << record.job().id() << " count=" << record.crashes()
                 << " error=\"" << absl::Utf8SafeCHexEscape(cause.substr(0, 512)) << '"';
    if (record.crashes() < kMostCrashes) {
      Warn(absl::StrCat("try ", record.job().tries(), " was cut off, so the job resumes: ", cause),
           record);
      return kFirstPause * (1 << record.crashes());
    }
    *record.mutable_verdict() = ResultOf(absl::InternalError(absl::StrCat(
        "the job was cut off ", kMostCrashes, " times, and is given up; the last time: ", cause)));
  }
  // A job that has a report has said all that it found.
  if (record.verdict().report().empty()) record.mutable_verdict()->set_output(end.output);
  return {};
}

void BlameForDaemonsCrash(JobRecord& record) {
  Requeue(record);
  if (record.has_verdict()) return;
  record.set_daemon_crashes(record.daemon_crashes() + 1);
  if (record.daemon_crashes() < kMostDaemonCrashes) {
    Warn(absl::StrCat("try ", record.job().tries(),
                      " was cut off, so the job resumes: the daemon died"),
         record);
    return;
  }
  *record.mutable_verdict() = ResultOf(absl::InternalError(absl::StrCat(
      "the daemon died ", kMostDaemonCrashes, " times while this job ran, so it is given up")));
}

bool MustRunAlone(const JobRecord& record) {
  return record.daemon_crashes() >= kDaemonCrashesInCompany;
}

void Requeue(JobRecord& record) {
  v1::Job& job = *record.mutable_job();
  job.set_state(v1::Job::STATE_QUEUED);
  job.clear_stage();
  job.clear_progress();
}

v1::JobResult End(JobRecord& record) {
  Requeue(record);
  v1::JobResult result = std::move(*record.mutable_verdict());
  record.clear_verdict();
  v1::Job& job = *record.mutable_job();
  job.set_end_time(Timestamp());
  job.mutable_result()->set_code(result.code());
  job.mutable_result()->set_message(result.message());
  const bool cancelled = result.code() == static_cast<int>(absl::StatusCode::kCancelled);
  job.set_state(cancelled ? v1::Job::STATE_CANCELLED : v1::Job::STATE_FAILED);
  if (result.code() == 0) job.set_state(v1::Job::STATE_DONE);
  return result;
}

std::vector<SpecPath> RealPathsOf(const v1::JobSpec& spec) {
  std::vector<SpecPath> paths = PathsOf(spec);
  const bool dry =
      spec.quantize().dry_run() || spec.dequantize().dry_run() || spec.cast().dry_run();
  for (SpecPath& path : paths) {
    path.is_output &= !dry;
    if (const absl::StatusOr<Location> place = Location::Parse(path.text); place.ok())
      path.text = place->bucket() + ":" + (place->path() / "").native();
  }
  return paths;
}

bool MustWaitFor(std::span<const SpecPath> later, std::span<const SpecPath> earlier) {
  const auto any = [](const SpecPath& /*path*/) { return true; };
  return WritesOver(earlier, later, any) || WritesOver(later, earlier, any);
}

bool ReadsOutputOf(std::span<const SpecPath> later, std::span<const SpecPath> earlier) {
  return WritesOver(earlier, later, [](const SpecPath& path) { return !path.is_output; });
}

}  // namespace quantd
