// How a JobQueue starts its jobs, and sees each to its end.
#include <sys/prctl.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/escaping.h"
#include "proto/job_spec.h"
#include "server/jobs/fate.h"
#include "server/jobs/queue.h"

namespace quantd {
namespace {

constexpr std::chrono::milliseconds kTidyInterval(250);
// For a bucket that does not answer.
constexpr std::chrono::minutes kTimeToConclude(5);

}  // namespace

void JobQueue::Start() {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  const MutexLock lock(mutex_);
  for (auto& [number, entry] : entries_) {
    if (entry.record.job().state() != v1::Job::STATE_RUNNING) continue;
    BlameForDaemonsCrash(entry.record);
    metrics_.RecordCrash(/*of_daemon=*/true);
    Store(entry);
  }
  StartWhatCan();
  dispatcher_ = std::jthread([this] { Dispatch(); });
}

void JobQueue::Interrupt(bool crash) {
  const MutexLock lock(mutex_);
  if (!std::exchange(stopping_, true)) crashing_ = crash;
  wake_.NotifyAll();
  for (auto& [number, entry] : entries_) entry.changed.NotifyAll();
}

void JobQueue::Stop() {
  Interrupt(/*crash=*/false);
  if (dispatcher_.joinable()) dispatcher_.join();
}

void JobQueue::Dispatch() {
  const MutexLock lock(mutex_);
  while (!stopping_ || !runners_.empty()) {
    wake_.WaitUntil(mutex_, Clock::now() + kTidyInterval);
    Tidy();
    StartWhatCan();
  }
  Tidy();
}

void JobQueue::Store(Entry& entry) {
  const std::string& id = entry.record.job().id();
  absl::Status status = entry.result ? store_.SaveResult(id, *entry.result) : absl::OkStatus();
  if (status.ok()) status = store_.Save(entry.record);
  if (!status.ok() && entry.stored)
    LOG(ERROR) << "Job " << id << " cannot be stored for now: " << status.message();
  entry.stored = status.ok();
  // Until now, a later daemon would have needed the journal.
  if (entry.stored && HasEnded(entry.record.job())) {
    entry.result.reset();
    store_.RemoveScratch(id);
  }
  entry.changed.NotifyAll();
}

void JobQueue::Finish(Entry& entry) {
  entry.result = End(entry.record);
  const v1::Job& job = entry.record.job();
  const double seconds = SecondsSince(job.start_time());
  LOG(INFO) << "event=job-ended id=" << job.id() << " state=" << WordFor(job.state())
            << " seconds=" << seconds << " error=\""
            << absl::Utf8SafeCHexEscape(job.result().message().substr(0, 512)) << '"';
  metrics_.RecordEnded(job, seconds);
  // They would take whatever was there before for its output.
  for (auto& [number, later] : entries_) {
    if (job.state() == v1::Job::STATE_DONE || number <= entry.record.number() ||
        HasEnded(later.record.job()) || later.record.has_verdict() ||
        !ReadsOutputOf(later.paths, entry.paths))
      continue;
    *later.record.mutable_verdict() = ResultOf(absl::AbortedError(
        absl::StrCat("it waited for job ", job.id(), " to write its input, and that ended as ",
                     WordFor(job.state()))));
    Store(later);
  }
  Store(entry);
}

void JobQueue::Tidy() {
  leaving_.clear();
  std::vector<Entry*> ended;
  for (auto& [number, entry] : entries_) {
    if (!entry.stored) Store(entry);
    // One that cannot be read is the operator's to remove.
    if (HasEnded(entry.record.job()) && entry.record.version() != 0) ended.push_back(&entry);
  }
  if (std::ssize(ended) <= options_.max_finished_jobs) return;
  std::ranges::sort(ended, {}, [](const Entry* entry) -> const std::string& {
    return entry->record.job().end_time();
  });
  for (const Entry* entry : ended | std::views::take(ended.size() - options_.max_finished_jobs)) {
    if (entry->readers > 0) continue;
    store_.Remove(entry->record.job().id());
    entries_.erase(entry->record.number());
  }
}

std::string JobQueue::LeastUsedGpu() const {
  std::map<std::string, int> uses;
  for (const auto& [number, runner] : runners_) ++uses[entries_.at(number).gpu];
  const std::vector<std::string> gpus = host_.gpus();
  return gpus.empty()
             ? ""
             : *std::ranges::min_element(gpus, {}, [&](const std::string& id) { return uses[id]; });
}

void JobQueue::StartWhatCan() {
  int free = options_.max_jobs;
  for (const auto& [number, runner] : runners_) {
    const JobRecord& record = entries_.at(number).record;
    free -= MustRunAlone(record) ? options_.max_jobs : 1;
  }
  const auto has_ended = [&](int64_t number) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !entries_.contains(number) || HasEnded(entries_.at(number).record.job());
  };
  for (auto& [number, entry] : entries_) {
    JobRecord& record = entry.record;
    if (stopping_ || record.job().state() != v1::Job::STATE_QUEUED) continue;
    // To be cleared away takes a moment, and waits for no other job.
    if (!record.has_verdict()) {
      while (!entry.after.empty() && has_ended(entry.after.back())) entry.after.pop_back();
      if (Clock::now() < entry.not_before || !entry.after.empty()) continue;
      free -= MustRunAlone(record) ? options_.max_jobs : 1;
      if (free < 0) continue;
    }
    entry.gpu = LeastUsedGpu();
    try {
      runners_.emplace(number, std::jthread([this, &started = entry] { Run(started); }));
    } catch (const std::system_error& error) {
      LOG_EVERY_N_SEC(ERROR, 60) << "No job can start: " << error.what();
      break;
    }
    if (record.job().tries() == 0 && !record.has_verdict())
      metrics_.RecordFirstStart(SecondsSince(record.job().create_time()));
    BeginTry(record);
    entry.advanced = Clock::now();
  }
  Publish();
}

void JobQueue::Publish() {
  JobMetrics::Now now{.running = static_cast<int>(runners_.size())};
  for (const auto& [number, entry] : entries_) {
    const v1::Job& job = entry.record.job();
    now.queued += static_cast<int>(job.state() == v1::Job::STATE_QUEUED);
    now.unstored += static_cast<int>(!entry.stored);
    if (!runners_.contains(number)) continue;
    double& stalled = now.stalled_seconds[std::max(job.stage().kind(), v1::JobStage::KIND_OPEN)];
    stalled =
        std::max(stalled, std::chrono::duration<double>(Clock::now() - entry.advanced).count());
  }
  metrics_.Set(now);
}

void JobQueue::Run(Entry& entry) {
  const MutexLock lock(mutex_);
  JobRecord& record = entry.record;
  Store(entry);
  if (!record.has_verdict()) Attempt(entry);
  if (record.has_verdict() && Conclude(entry)) {
    Finish(entry);
  } else if (!crashing_) {
    Requeue(record);
    Store(entry);
  }
  leaving_.push_back(std::move(runners_.extract(record.number()).mapped()));
  StartWhatCan();
  wake_.NotifyAll();
}

void JobQueue::Attempt(Entry& entry) {
  JobRecord& record = entry.record;
  TryEnd end = RunProcess(entry, /*concluding=*/false);
  if (end.result && !end.result->report().empty()) {
    // It got to its end, whatever came meanwhile.
    *record.mutable_verdict() = *std::move(end.result);
  } else if (!stopping_ && !record.has_verdict()) {
    const int crashes = record.crashes();
    entry.not_before = Clock::now() + Judge(std::move(end), record);
    if (record.crashes() > crashes) metrics_.RecordCrash(/*of_daemon=*/false);
  }
}

bool JobQueue::Conclude(Entry& entry) {
  JobRecord& record = entry.record;
  if (record.job().tries() == 0 || !record.verdict().report().empty() ||
      std::ranges::none_of(entry.paths, &SpecPath::is_output))
    return true;
  Store(entry);
  for (int tries = 0; tries < kMostCrashes; ++tries) {
    if (stopping_) return false;
    const Clock::time_point start = Clock::now();
    TryEnd end = RunProcess(entry, /*concluding=*/true);
    const bool published = end.result && !end.result->report().empty();
    if (published) *record.mutable_verdict() = *end.result;
    if (published || (end.result && !stopping_)) return true;
    if (Clock::now() - start > kTimeToConclude) break;
  }
  return !stopping_;
}

TryEnd JobQueue::RunProcess(Entry& entry, bool concluding) {
  const v1::Job& job = entry.record.job();
  const auto on_event = [&](const v1::JobEvent& event) {
    const MutexLock lock(mutex_);
    if (!event.has_warning()) entry.advanced = Clock::now();
    AddEvent(event, entry.record);
    entry.changed.NotifyAll();
  };
  const auto should_stop = [&, deadline = Clock::now() + kTimeToConclude] {
    const MutexLock lock(mutex_);
    return stopping_ || (concluding ? Clock::now() > deadline : entry.record.has_verdict());
  };
  const JobTry attempt{host_.program,
                       host_.reach,
                       concluding ? std::nullopt : std::optional(job.spec()),
                       store_.ScratchOf(job.id()),
                       entry.gpu,
                       on_event,
                       should_stop};
  mutex_.Unlock();
  absl::StatusOr<TryEnd> end = RunTry(attempt);
  mutex_.Lock();
  // The fault is the host's, and not the spec's.
  return end.ok() ? *std::move(end) : TryEnd{ResultOf(absl::InternalError(end.status().message()))};
}

}  // namespace quantd
