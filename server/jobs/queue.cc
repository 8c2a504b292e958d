// The calls of a JobQueue. running.cc has the rest.
#include "server/jobs/queue.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/log/log.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "base/status_macros.h"
#include "proto/job_spec.h"
#include "re2/re2.h"
#include "server/jobs/fate.h"

namespace quantd {
namespace {

constexpr size_t kPageBytes = 1 << 20;
constexpr std::chrono::milliseconds kWatchInterval(200);

absl::Status Stopping() { return absl::UnavailableError("the daemon is stopping"); }

// Follows a record's events, of which only the last can change: a progress is replaced by the next.
class Cursor {
 public:
  Cursor(const JobRecord& record, bool from_start) {
    if (from_start) return;
    past_ = record.events_size();
    for (int i = 0; record.job().has_stage() && i < record.events_size(); ++i) {
      if (record.events(i).has_stage()) past_ = i;
    }
  }

  std::vector<v1::WatchJobResponse> News(const JobRecord& record) {
    std::vector<v1::WatchJobResponse> news;
    const bool first = state_ == v1::Job::STATE_UNSPECIFIED;
    if (first) news.emplace_back().set_state(state_ = record.job().state());
    if (next_ > past_ && record.events(next_ - 1).progress().done() != done_) --next_;
    for (; next_ < record.events_size(); ++next_) {
      const v1::JobEvent& event = record.events(next_);
      done_ = event.progress().done();
      if (next_ >= past_ || event.has_warning()) *news.emplace_back().mutable_event() = event;
    }
    if (state_ != record.job().state())
      news.emplace_back().set_state(state_ = record.job().state());
    return news;
  }

 private:
  v1::Job::State state_ = v1::Job::STATE_UNSPECIFIED;
  int past_ = 0, next_ = 0;
  int64_t done_ = 0;
};

}  // namespace

JobQueue::JobQueue(const JobOptions& options, Host host, JobStore store,
                   prometheus::Registry& registry)
    : options_(options),
      host_(std::move(host)),
      store_(std::move(store)),
      metrics_(registry, options.max_jobs) {}

absl::StatusOr<std::unique_ptr<JobQueue>> JobQueue::Open(const JobOptions& options, Host host,
                                                         prometheus::Registry& registry) {
  QD_ASSIGN_OR_RETURN(JobStore store, JobStore::Open(options.state_dir));
  QD_ASSIGN_OR_RETURN(std::vector<JobRecord> records, store.Load());
  std::ranges::sort(records, {}, &JobRecord::number);
  std::unique_ptr<JobQueue> queue(
      new JobQueue(options, std::move(host), std::move(store), registry));
  const MutexLock lock(queue->mutex_);
  for (JobRecord& record : records) {
    std::vector<SpecPath> paths =
        RealPathsOf(HasEnded(record.job()) ? v1::JobSpec() : record.job().spec());
    Entry& entry = queue->Insert(std::move(record), std::move(paths));
    if (entry.record.version() == 0) entry.result = entry.record.job().result();
  }
  return queue;
}

JobQueue::Entry& JobQueue::Insert(JobRecord record, std::vector<SpecPath> paths) {
  last_number_ = std::max(last_number_ + 1, record.number());
  record.set_number(last_number_);
  Entry& entry = entries_[last_number_];
  entry.record = std::move(record);
  if (HasEnded(entry.record.job())) return entry;
  entry.paths = std::move(paths);
  for (const auto& [number, earlier] : entries_) {
    if (&earlier != &entry && !HasEnded(earlier.record.job()) &&
        MustWaitFor(entry.paths, earlier.paths))
      entry.after.push_back(number);
  }
  return entry;
}

absl::StatusOr<JobQueue::Entry*> JobQueue::Find(const std::string& id) {
  for (auto& [number, entry] : entries_) {
    if (entry.record.job().id() == id) return &entry;
  }
  return absl::NotFoundError(absl::StrCat("the daemon has no job \"",
                                          absl::CHexEscape(id.substr(0, 64)),
                                          "\"; of those that have ended, it keeps ",
                                          options_.max_finished_jobs, " (--max-finished-jobs)"));
}

// The job's process checks all of this again, as it opens each file.
absl::Status JobQueue::Admit(const v1::SubmitJobRequest& request) const {
  if (!RE2::FullMatch(request.request_id(), R"([\w.:-]{0,128})"))
    return Invalid(R"(a request id has up to 128 letters, digits and ".", "_", ":" or "-")");
  const v1::JobSpec& spec = request.spec();
  QD_RETURN_IF_ERROR(CheckSpec(spec));
  if (spec.quantize().trust_remote_code() || spec.calibrate().trust_remote_code() ||
      spec.evaluate().trust_remote_code())
    QD_RETURN_IF_ERROR(host_.reach.CheckOwnCode());
  for (const SpecPath& path : PathsOf(spec))
    QD_RETURN_IF_ERROR(path.is_output ? host_.reach.CheckWrite(path.text)
                                      : host_.reach.CheckInput(path.text));
  return absl::OkStatus();
}

absl::StatusOr<v1::Job> JobQueue::Submit(const v1::SubmitJobRequest& request) {
  const absl::Status admitted = Admit(request);
  std::vector<SpecPath> paths = RealPathsOf(request.spec());
  const MutexLock lock(mutex_);
  int queued = 0;
  for (const auto& [number, entry] : entries_) {
    const v1::Job& job = entry.record.job();
    queued += static_cast<int>(job.state() == v1::Job::STATE_QUEUED);
    if (request.request_id().empty() || job.request_id() != request.request_id()) continue;
    if (job.spec().SerializeAsString() == request.spec().SerializeAsString()) return job;
    return Invalid("the request id ", request.request_id(), " is that of job ", job.id(),
                   ", which is another command");
  }
  QD_RETURN_IF_ERROR(admitted);
  if (stopping_) return Stopping();
  if (queued >= options_.max_queued_jobs)
    return absl::ResourceExhaustedError(absl::StrCat(
        "the daemon has ", queued, " jobs waiting, and takes no more (--max-queued-jobs)"));
  JobRecord record;
  record.set_version(JobStore::kVersion);
  record.set_number(last_number_ + 1);
  v1::Job& job = *record.mutable_job();
  job.set_id(UniqueSuffix());
  job.set_request_id(request.request_id());
  job.set_state(v1::Job::STATE_QUEUED);
  *job.mutable_spec() = request.spec();
  job.set_command(CommandOf(CommandIn(request.spec())));
  job.set_create_time(Timestamp());
  if (const absl::Status status = store_.Add(record); !status.ok())
    return absl::ResourceExhaustedError(
        absl::StrCat("the daemon cannot store the job: ", status.message()));
  LOG(INFO) << "event=job-submitted id=" << job.id() << " command=\""
            << absl::Utf8SafeCHexEscape(job.command().substr(0, 512)) << '"';
  metrics_.RecordSubmitted(job.spec());
  const Entry& entry = Insert(std::move(record), std::move(paths));
  StartWhatCan();
  return entry.record.job();
}

absl::StatusOr<v1::JobResult> JobQueue::ResultOfEnded(Entry& entry) {
  if (entry.result) return *entry.result;
  const std::string id = entry.record.job().id();
  ++entry.readers;
  mutex_.Unlock();
  absl::StatusOr<v1::JobResult> result = store_.ReadResult(id);
  mutex_.Lock();
  --entry.readers;
  if (result.ok()) return result;
  return absl::DataLossError(
      absl::StrCat("job ", id, " is ", WordFor(entry.record.job().state()),
                   ", and its report cannot be read: ", result.status().message()));
}

absl::StatusOr<v1::Job> JobQueue::Get(const std::string& id) {
  const MutexLock lock(mutex_);
  QD_ASSIGN_OR_RETURN(Entry* const entry, Find(id));
  v1::Job job = entry->record.job();
  if (HasEnded(job)) {
    QD_ASSIGN_OR_RETURN(*job.mutable_result(), ResultOfEnded(*entry));
  }
  return job;
}

absl::StatusOr<v1::ListJobsResponse> JobQueue::List(const std::string& page_token) {
  int64_t first = 0;
  if (!page_token.empty() && !absl::SimpleAtoi(page_token, &first))
    return Invalid("the page token is not one that this daemon gave");
  v1::ListJobsResponse page;
  const MutexLock lock(mutex_);
  size_t bytes = 0;
  auto next = entries_.lower_bound(first);
  for (; next != entries_.end() && bytes < kPageBytes; ++next)
    bytes += (*page.add_jobs() = next->second.record.job()).ByteSizeLong();
  if (next != entries_.end()) page.set_next_page_token(absl::StrCat(next->first));
  return page;
}

absl::StatusOr<v1::Job> JobQueue::Cancel(const std::string& id) {
  const MutexLock lock(mutex_);
  QD_ASSIGN_OR_RETURN(Entry* const entry, Find(id));
  JobRecord& record = entry->record;
  if (HasEnded(record.job()) || record.has_verdict()) return record.job();
  if (stopping_) return Stopping();
  *record.mutable_verdict() =
      ResultOf(absl::CancelledError(absl::StrCat("job ", id, " was cancelled")));
  if (record.job().tries() == 0) {
    Finish(*entry);
  } else {
    Store(*entry);
  }
  StartWhatCan();
  return record.job();
}

absl::Status JobQueue::Watch(const v1::WatchJobRequest& request,
                             const std::function<bool()>& wanted,
                             const std::function<void(const v1::WatchJobResponse&)>& send) {
  const MutexLock lock(mutex_);
  QD_ASSIGN_OR_RETURN(Entry* const entry, Find(request.id()));
  ++entry->readers;
  const absl::Cleanup leave = [entry] { --entry->readers; };
  Cursor cursor(entry->record, request.from_start());
  for (bool ended = false; !ended;) {
    std::vector<v1::WatchJobResponse> news = cursor.News(entry->record);
    ended = HasEnded(entry->record.job());
    if (ended) {
      QD_ASSIGN_OR_RETURN(*news.emplace_back().mutable_event()->mutable_result(),
                          ResultOfEnded(*entry));
    } else if (stopping_) {
      return Stopping();
    }
    if (news.empty()) entry->changed.WaitUntil(mutex_, Clock::now() + kWatchInterval);
    mutex_.Unlock();
    for (const v1::WatchJobResponse& one : news) send(one);
    const bool go_on = wanted();
    mutex_.Lock();
    if (!go_on) break;
  }
  return absl::OkStatus();
}

}  // namespace quantd
