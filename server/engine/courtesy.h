// Keeps a checkpoint job's copying from holding small calls up.
//
// A job's lanes copy files on every core, and a small call wakes a dozen threads on its way. Each
// of those may wait a few milliseconds for a core, unless what runs there has the policy
// SCHED_IDLE. A thread cannot leave that policy without privilege, so each lane has a second thread
// for it. That holds none of the daemon's locks, and none of CUDA's.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>

namespace quantd {

// Thread-safe.
class Courtesy {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Courtesy(std::function<Clock::time_point()> now = Clock::now) : now_(std::move(now)) {}

  void NoteSmallCall();

  // Runs `copy`, and waits for it. While small calls come, it gets only the time that other threads
  // leave. If they leave next to none, it takes its usual share again for a while.
  void Run(const std::function<void()>& copy);

 private:
  const std::function<Clock::time_point()> now_;
  std::atomic<Clock::time_point> wanted_until_{}, resting_until_{};
};

}  // namespace quantd
