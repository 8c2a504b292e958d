#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

namespace quantd {

// Raises an alarm for whatever takes longer than a limit. Thread-safe.
class Watchdog {
 public:
  explicit Watchdog(std::chrono::duration<double> limit);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  // Destroying this ends the watch, and waits for its alarm if that is being raised.
  using Guard = std::shared_ptr<void>;
  // `alarm` is called at most once, on the watchdog's thread. It must not use this watchdog.
  Guard Watch(std::function<void()> alarm);

 private:
  using Clock = std::chrono::steady_clock;
  struct Entry {
    Clock::time_point deadline;
    std::function<void()> alarm;
  };

  void Patrol();

  const Clock::duration limit_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::list<Entry> entries_;
  bool stopping_ = false;
  std::jthread thread_;
};

}  // namespace quantd
