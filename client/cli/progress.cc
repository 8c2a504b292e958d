#include "client/cli/progress.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/printable.h"

namespace quantd {

void Warn(std::string_view text) {
  std::cerr << absl::StrCat("quantctl: warning: ", Printable(text), "\n");
}

ProgressBar::ProgressBar(bool as_json) : as_json_(as_json), terminal_(isatty(STDERR_FILENO) != 0) {}

void ProgressBar::Restart(int64_t total, bool of_bytes) {
  EndLine();
  const MutexLock lock(mutex_);
  done_ = 0, total_ = total, rate_ = of_bytes;
  start_ = drawn_ = Clock::now();
}

void ProgressBar::EndLine() {
  const MutexLock lock(mutex_);
  if (std::exchange(line_open_, false)) std::cerr << '\n';
}

void ProgressBar::Add(int64_t more) {
  const MutexLock lock(mutex_);
  done_ += more;
  const Clock::time_point now = Clock::now();
  if ((done_ == total_ && more > 0) ||
      now - drawn_ > std::chrono::milliseconds(terminal_ || as_json_ ? 100 : 5000))
    Draw(now);
}

void ProgressBar::Draw(Clock::time_point now) {
  constexpr size_t kWidth = 30;
  if (done_ == 0) return;
  drawn_ = now;
  if (as_json_) {
    std::cerr << absl::StrFormat("{\"done\": %d, \"total\": %d}\n", std::min(done_, total_),
                                 total_);
    return;
  }
  const double share = std::min(static_cast<double>(done_) / static_cast<double>(total_), 1.0);
  const double seconds = std::chrono::duration<double>(now - start_).count();
  const auto left = static_cast<int64_t>(seconds * (1 - share) / share);
  const auto filled = static_cast<size_t>(share * kWidth);
  std::cerr << absl::StrFormat(
      "%s[%s%s] %3d%%  %s%d:%02d left%s", terminal_ ? "\r" : "", std::string(filled, '#'),
      std::string(kWidth - filled, '.'), static_cast<int>(share * 100),
      rate_ ? FormatBytes(static_cast<double>(done_) / seconds) + "/s  " : "", left / 60, left % 60,
      terminal_ ? "\033[K" : "\n");
  line_open_ = terminal_;
}

}  // namespace quantd
