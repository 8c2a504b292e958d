// The queue of one device.
//
// Threads called lanes each take what is already waiting, with no timer, and run it as one batch.
// Small requests have lanes of their own, so they never wait behind large ones. Those run one
// batch at a time, while the others send responses, so that requests gather into fewer launches as
// the load rises. `Shares` says which client goes next, and one client's requests take turns.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <list>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "base/watchdog.h"
#include "server/engine/executor.h"
#include "server/engine/shares.h"
#include "server/engine/work.h"

namespace quantd {

// Thread-safe.
class Scheduler {
 public:
  struct Options {
    int bulk_lanes = 2, small_lanes = 2;
    // A GPU that takes longer over one batch has hung, and counts as lost.
    double max_kernel_seconds = 60;
    int64_t retained_bytes = 0;
    Executor::Observer executor;
    // A batch has left the queue, where its first item waited this long.
    std::function<void(int items, double waited_seconds)> on_batch;
    std::function<void(int change)> on_queue_depth;
    std::function<void()> on_small_request = [] {};
    // Called once, when the device is lost, before any item ends for that.
    std::function<void(const absl::Status&)> on_lost;
    // Is offered each item that the loss leaves unfinished. False if it must fail.
    std::function<bool(Request&, Item&)> hand_over;
  };

  Scheduler(Device& device, const DataRoots& roots, PinnedAllowance& pinned, Options options);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  // Queues some items of `request`, and counts them as finished when each has its status.
  void Submit(Request& request, std::vector<Item*> items);

  // The bytes of the items that are queued or running.
  int64_t load() const { return load_; }

  // Runs `step` while no batch does. Work that waited for one such step goes before the next.
  absl::Status RunAlone(const std::function<absl::Status()>& step);

  // If `status` says that the device is lost, gives it up, and ends what is queued and running.
  void NoteFailure(const absl::Status& status);
  // Why the device is lost. Ok if it is not.
  absl::Status loss() const;
  bool lost() const { return lost_; }

 private:
  struct Taken {
    Request* request;
    Item* item;
    Shares::Account* account = nullptr;
    // The device's seconds that it should take.
    double foreseen = 0;
  };

  // What is left of one request. It is never empty.
  struct Waiting {
    std::deque<Taken> items;
    std::chrono::steady_clock::time_point since;

    Shares::Account& account() const { return *items.front().account; }
  };

  struct Queue {
    std::list<Waiting> waiting;
    CondVar wake;
    // A batch needs one. The last to be given back is taken first, so few ever hold memory.
    std::vector<std::unique_ptr<Executor>> idle;
    // A small launch is mostly latency, so the two queues' differ.
    Paces paces;

    bool Ready() const { return !idle.empty() && !waiting.empty(); }
  };

  void RunLane(bool small);
  std::vector<Taken> TakeBatch(Queue& queue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  double Foresee(const Queue& queue, const Item& item) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Charges the batch's clients for its launches.
  void Settle(Queue& queue, const std::vector<Taken>& batch,
              const std::vector<Executor::Timing>& timings) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WakeLanes() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status RunBatch(Executor& executor, const std::vector<Taken>& batch);
  void Complete(const std::vector<Taken>& batch) ABSL_LOCKS_EXCLUDED(mutex_);
  // Ends what is queued, and all that is submitted from now on.
  void Stop(const absl::Status& why) ABSL_LOCKS_EXCLUDED(mutex_);
  Watchdog::Guard WatchDevice();

  Device& device_;
  const Options options_;
  RetainedMemory retained_;
  FactorCache factors_;
  std::atomic<int64_t> load_ = 0;
  std::atomic<bool> lost_ = false;

  // Held by the step that runs alone, or is next to.
  Mutex alone_mutex_;
  // Held while the loss is told, so that no other thread ends an item before that.
  Mutex loss_mutex_;
  mutable Mutex mutex_;
  CondVar batch_ended_;
  Queue small_ ABSL_GUARDED_BY(mutex_), bulk_ ABSL_GUARDED_BY(mutex_);
  Shares shares_ ABSL_GUARDED_BY(mutex_);
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  bool alone_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status stopped_ ABSL_GUARDED_BY(mutex_), loss_ ABSL_GUARDED_BY(mutex_);
  Watchdog watchdog_;
  std::vector<std::jthread> lanes_;
};

}  // namespace quantd
