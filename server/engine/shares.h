// Shares one device's time among its clients. docs/operations.md states the rule.
//
// This is start-time fair queuing with a short queue on the device. A client is *behind* another
// if its kernels have had less time. Order alone would not do: a client with many calls would fill
// every lane, with large batches, in the moments when the other's few calls are on the wire.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "kernels/task.h"

namespace quantd {

// What each kernel takes when it has the device to itself, which is about the best that it has
// lately done. A launch's own time will not do: it includes its wait for others on other streams,
// so that small launches would pay for large ones. Not thread-safe.
class Paces {
 public:
  void Learn(const Kernel& kernel, int64_t bytes, double seconds);
  // Zero for a kernel that has not run yet.
  double SecondsFor(const Kernel& kernel, int64_t bytes) const;

 private:
  struct Pace {
    Kernel kernel;
    double seconds_per_byte;
  };

  std::vector<Pace> paces_;
};

// Not thread-safe. Work is given in seconds of the device's time, as far as that can be foreseen.
class Shares {
 public:
  using Clock = std::chrono::steady_clock;

  // Long enough that its launch hardly counts, and no longer than a call takes to come back.
  static constexpr double kTurnSeconds = 125e-6;

  // Lives for as long as it has items.
  struct Account {
    // What its work has taken, and will take of that which is running.
    double used = 0;
    double running = 0;
    // What waits, and will start with no wait for storage.
    double ready = 0;
    int running_items = 0, items = 0;
    Clock::time_point last_seen;
  };

  // `client` has queued `items` more.
  Account& Arrive(const std::string& client, int items, Clock::time_point now);
  // One of them leaves the queue for the device.
  void Start(Account& account, double foreseen);
  // That one has ended.
  void End(Account& account, double foreseen, double taken, Clock::time_point now);

  // Forgets the clients that have gone quiet, and says whether several are left.
  bool IsShared(Clock::time_point now);
  // False while the work of the clients that are behind it keeps the device busy, or while it has
  // as much running as it takes to do that alone.
  bool MayStart(const Account& account) const;

 private:
  std::map<std::string, Account> accounts_;
  int with_items_ = 0;
  // Where a new client starts: what one that was always there would have used by now. It is no less
  // than any client had used when an item of its started.
  double front_ = 0;
};

}  // namespace quantd
