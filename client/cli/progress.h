// What quantctl says on stderr while it works.
#pragma once

#include <chrono>
#include <cstdint>
#include <string_view>

#include "base/mutex.h"

namespace quantd {

void Warn(std::string_view text);

// A bar with the rate and the time left. In a log it is a line every few seconds. Thread-safe.
class ProgressBar {
 public:
  // With `as_json`, each drawing is a line of JSON.
  explicit ProgressBar(bool as_json);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { EndLine(); }

  // Only a count of bytes has a rate.
  void Restart(int64_t total, bool of_bytes);
  void Add(int64_t more);
  // So that other text starts on a line of its own.
  void EndLine();

 private:
  using Clock = std::chrono::steady_clock;

  void Draw(Clock::time_point now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const bool as_json_, terminal_;
  Mutex mutex_;
  int64_t done_ ABSL_GUARDED_BY(mutex_) = 0, total_ ABSL_GUARDED_BY(mutex_) = 0;
  bool rate_ ABSL_GUARDED_BY(mutex_) = false, line_open_ ABSL_GUARDED_BY(mutex_) = false;
  Clock::time_point start_ ABSL_GUARDED_BY(mutex_), drawn_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd
