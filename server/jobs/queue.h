// The daemon's jobs: it stores them, runs them in the order of their submission, and resumes them.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "base/reach.h"
#include "proto/job_spec.h"
#include "server/jobs/metrics.h"
#include "server/jobs/options.h"
#include "server/jobs/process.h"
#include "server/jobs/store.h"

namespace quantd {

// Its calls are those of JobService, with the statuses that job.proto gives them. Thread-safe.
class JobQueue {
 public:
  struct Host {
    // quantctl.
    std::string program;
    Reach reach;
    // The ids of the GPUs that serve now.
    std::function<std::vector<std::string>()> gpus;
  };

  static absl::StatusOr<std::unique_ptr<JobQueue>> Open(const JobOptions& options, Host host,
                                                        prometheus::Registry& registry);
  JobQueue(const JobQueue&) = delete;
  JobQueue& operator=(const JobQueue&) = delete;
  ~JobQueue() { Stop(); }

  std::string ListenAddress() const { return store_.ListenAddress(); }
  // Once the daemon listens there.
  void Start();
  // Has the running jobs stop, and returns at once. They resume under the next daemon, for which a
  // `crash` counts against them.
  void Interrupt(bool crash);
  // Interrupts, and waits until no job has a process.
  void Stop();

  absl::StatusOr<v1::Job> Submit(const v1::SubmitJobRequest& request);
  absl::StatusOr<v1::Job> Get(const std::string& id);
  absl::StatusOr<v1::ListJobsResponse> List(const std::string& page_token);
  absl::StatusOr<v1::Job> Cancel(const std::string& id);
  // Returns when `send` has had the result. It asks `wanted` several times a second.
  absl::Status Watch(const v1::WatchJobRequest& request, const std::function<bool()>& wanted,
                     const std::function<void(const v1::WatchJobResponse&)>& send);

 private:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    JobRecord record;
    // Set from its end until that is on disk.
    std::optional<v1::JobResult> result;
    bool stored = true;
    std::vector<SpecPath> paths;
    // Earlier jobs that must end first.
    std::vector<int64_t> after;
    Clock::time_point not_before, advanced;
    std::string gpu;
    int readers = 0;
    CondVar changed;
  };

  JobQueue(const JobOptions& options, Host host, JobStore store, prometheus::Registry& registry);

  absl::Status Admit(const v1::SubmitJobRequest& request) const;
  Entry& Insert(JobRecord record, std::vector<SpecPath> paths)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Entry*> Find(const std::string& id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // It lets go of the lock while it reads.
  absl::StatusOr<v1::JobResult> ResultOfEnded(Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Tells the watchers. If the disk fails, the job goes on, and this is tried again later.
  void Store(Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Finish(Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void Dispatch();
  void StartWhatCan() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Tidy() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Publish() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::string LeastUsedGpu() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // These run in the job's own thread. The last two let go of the lock while a process runs.
  void Run(Entry& entry);
  void Attempt(Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // False if the daemon's stop came first.
  bool Conclude(Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  TryEnd RunProcess(Entry& entry, bool concluding) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const JobOptions options_;
  const Host host_;
  const JobStore store_;
  JobMetrics metrics_;

  Mutex mutex_;
  CondVar wake_;
  // By their numbers.
  std::map<int64_t, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  int64_t last_number_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false, crashing_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<int64_t, std::jthread> runners_ ABSL_GUARDED_BY(mutex_);
  // Those that have only to return.
  std::vector<std::jthread> leaving_ ABSL_GUARDED_BY(mutex_);
  std::jthread dispatcher_;
};

}  // namespace quantd
