// The two ways in which quantctl passes on what a job says. Both stop it at a signal.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>

#include "absl/status/statusor.h"
#include "client/checkpoint/job/observer.h"
#include "client/checkpoint/job/report.h"
#include "client/cli/progress.h"
#include "client/cli/signals.h"

namespace quantd {

// For people, on stderr.
class Printer final : public Observer {
 public:
  explicit Printer(bool json_progress) : bar_(json_progress) {}

  void OnStage(const v1::JobStage& stage) override;
  void OnProgress(int64_t more) override { bar_.Add(more); }
  void OnWarning(std::string_view warning) override;
  bool ShouldStop() override { return CaughtSignal() != 0; }

 private:
  ProgressBar bar_;
};

// For programs: a JobEvent on each line of stdout, as JSON.
class EventWriter final : public Observer {
 public:
  void OnStage(const v1::JobStage& stage) override;
  void OnProgress(int64_t more) override;
  void OnWarning(std::string_view warning) override;
  // The job is its reader's, and ends with that.
  bool ShouldStop() override { return CaughtSignal() != 0 || unread_ || getppid() != parent_; }

  // Writes the last event, and returns its status.
  absl::Status End(const absl::StatusOr<Report>& report);

 private:
  void Write(const v1::JobEvent& event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const pid_t parent_ = getppid();
  std::atomic<bool> unread_ = false;
  Mutex mutex_;
  int64_t done_ ABSL_GUARDED_BY(mutex_) = 0, total_ ABSL_GUARDED_BY(mutex_) = 0;
  std::chrono::steady_clock::time_point told_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd
