#include "base/watchdog.h"

#include <utility>

namespace quantd {

Watchdog::Watchdog(std::chrono::duration<double> limit)
    : limit_(std::chrono::duration_cast<Clock::duration>(limit)), thread_([this] { Patrol(); }) {}

Watchdog::~Watchdog() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  wake_.notify_one();
}

Watchdog::Guard Watchdog::Watch(std::function<void()> alarm) {
  const std::scoped_lock lock(mutex_);
  const auto entry = entries_.insert(entries_.end(), {Clock::now() + limit_, std::move(alarm)});
  return {&*entry, [this, entry](void* /*entry*/) {
            const std::scoped_lock inner(mutex_);
            entries_.erase(entry);
          }};
}

// Every watch is as long, so the entries are in order, and a new one never needs to wake this.
void Watchdog::Patrol() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const Clock::time_point now = Clock::now();
    auto entry = entries_.begin();
    for (; entry != entries_.end() && entry->deadline <= now; ++entry) {
      if (entry->alarm) std::exchange(entry->alarm, nullptr)();
    }
    const Clock::time_point next = entry == entries_.end() ? now + limit_ : entry->deadline;
    wake_.wait_until(lock, next);
  }
}

}  // namespace quantd
