#include "server/engine/scheduler.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

namespace quantd {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kSmallRequestBytes = 1 << 20;
// A batch of regions is cut at about a millisecond of a GPU's time.
constexpr int64_t kMaxBatchBytes = int64_t{4} << 30;
constexpr size_t kMaxBatchItems = 4096;
// How long queued work may hold off the next step of a benchmark.
constexpr std::chrono::milliseconds kTurnBetweenSteps(50);

// An empty item still costs something.
int64_t LoadOf(const Item& item) { return item.cast.Bytes() + 256; }

}  // namespace

Scheduler::Scheduler(Device& device, const DataRoots& roots, PinnedAllowance& pinned,
                     Options options)
    : device_(device),
      options_(std::move(options)),
      retained_(device, options_.retained_bytes),
      factors_(device),
      watchdog_(std::chrono::duration<double>(options_.max_kernel_seconds)) {
  Executor::Observer observer = options_.executor;
  observer.watch = [this] { return WatchDevice(); };
  for (int i = 0; i <= options_.bulk_lanes; ++i)
    (i == 0 ? small_ : bulk_)
        .idle.push_back(
            std::make_unique<Executor>(device_, roots, pinned, retained_, factors_, observer));
  // If a lane cannot start, the others are joined, and no destructor tells them to end.
  absl::Cleanup abandon = [this] { Stop(absl::UnavailableError("the daemon is stopping")); };
  for (int i = 0; i < options_.small_lanes + options_.bulk_lanes; ++i)
    lanes_.emplace_back([this, i] { RunLane(i < options_.small_lanes); });
  std::move(abandon).Cancel();
}

Scheduler::~Scheduler() { Stop(absl::UnavailableError("the daemon is stopping")); }

void Scheduler::Submit(Request& request, std::vector<Item*> items) {
  int64_t load = 0;
  for (const Item* item : items) load += LoadOf(*item);
  load_ += load;
  // Storage can stall, and that must not stall the small lane.
  const bool small = load <= kSmallRequestBytes && std::ranges::none_of(items, &Item::UsesFiles);
  if (small) options_.on_small_request();
  std::vector<Taken> refused;
  CondVar* wake = nullptr;
  {
    const MutexLock lock(mutex_);
    if (stopped_.ok()) {
      Queue& queue = small ? small_ : bulk_;
      options_.on_queue_depth(static_cast<int>(items.size()));
      Waiting& waiting = queue.waiting.emplace_back(Waiting{.since = Clock::now()});
      Shares::Account& account =
          shares_.Arrive(request.client, static_cast<int>(items.size()), waiting.since);
      for (Item* item : items) {
        waiting.items.push_back({&request, item, &account, Foresee(queue, *item)});
        if (small) account.ready += waiting.items.back().foreseen;
      }
      if (queue.Ready()) wake = &queue.wake;
    } else {
      for (Item* item : items) refused.emplace_back(&request, item).item->status = stopped_;
    }
  }
  if (wake != nullptr) wake->NotifyOne();
  Complete(refused);
}

// Nobody is held back for an item that may stall on storage, or for a calibrated one on a GPU,
// which leaves most of it free.
double Scheduler::Foresee(const Queue& queue, const Item& item) const {
  if (item.UsesFiles() || (item.cast.kernel.calibrated && device_.info().is_gpu)) return 0;
  return queue.paces.SecondsFor(item.cast.kernel, item.cast.Bytes());
}

// Takes the first item of the client that is furthest behind, and with it every waiting item of the
// same kernel that fits. Takes nothing if every client must wait.
std::vector<Scheduler::Taken> Scheduler::TakeBatch(Queue& queue) {
  const Clock::time_point now = Clock::now();
  const bool shared = shares_.IsShared(now);
  if (shared)
    queue.waiting.sort(
        [](const auto& a, const auto& b) { return a.account().used < b.account().used; });
  std::vector<Taken> batch;
  std::chrono::duration<double> waited{};
  int64_t staged = 0, held = 0, bytes = 0;
  double foreseen = 0;
  bool full = false, may_start = true;
  const Shares::Account* asked = nullptr;
  std::list<Waiting> served;
  for (auto next = queue.waiting.begin(); next != queue.waiting.end() && !full;) {
    const auto waiting = next++;
    if (shared && std::exchange(asked, &waiting->account()) != &waiting->account())
      may_start = shares_.MayStart(*asked);
    if (!may_start) continue;
    if (batch.empty()) waited = now - waiting->since;
    const size_t taken = std::erase_if(waiting->items, [&](const Taken& one) {
      const Item& item = *one.item;
      if (full || (!batch.empty() && item.cast.kernel != batch[0].item->cast.kernel)) return false;
      staged += item.StagedBytes();
      held += item.HeldBytes();
      bytes += item.cast.Bytes();
      foreseen += one.foreseen;
      // Reading a file is the slow step, so each gets a lane to itself once it is worth one.
      const int64_t most = item.UsesFiles() ? kSmallRequestBytes : kStagingBytes;
      full = !batch.empty() &&
             (staged > most || held > 4 * kStagingBytes || bytes > kMaxBatchBytes ||
              batch.size() == kMaxBatchItems || (shared && foreseen > Shares::kTurnSeconds));
      if (!full) batch.push_back(one);
      return !full;
    });
    if (waiting->items.empty()) {
      queue.waiting.erase(waiting);
    } else if (taken > 0) {
      served.splice(served.end(), queue.waiting, waiting);
    }
  }
  queue.waiting.splice(queue.waiting.end(), served);
  if (batch.empty()) return batch;
  for (const Taken& one : batch) {
    if (&queue == &small_) one.account->ready -= one.foreseen;
    shares_.Start(*one.account, one.foreseen);
  }
  options_.on_queue_depth(-static_cast<int>(batch.size()));
  options_.on_batch(static_cast<int>(batch.size()), waited.count());
  return batch;
}

void Scheduler::Settle(Queue& queue, const std::vector<Taken>& batch,
                       const std::vector<Executor::Timing>& timings) {
  double seconds = 0;
  for (const Executor::Timing& one : timings) {
    queue.paces.Learn(one.kernel, one.bytes, one.seconds);
    seconds += queue.paces.SecondsFor(one.kernel, one.bytes);
  }
  const Clock::time_point now = Clock::now();
  double bytes = 0;
  for (const Taken& one : batch) bytes += static_cast<double>(LoadOf(*one.item));
  for (const Taken& one : batch)
    shares_.End(*one.account, one.foreseen,
                seconds * static_cast<double>(LoadOf(*one.item)) / bytes, now);
}

// What starts or ends in one queue can let a client go on in the other.
void Scheduler::WakeLanes() {
  for (Queue* queue : {&small_, &bulk_}) {
    if (queue->Ready()) queue->wake.NotifyOne();
  }
}

absl::Status Scheduler::RunBatch(Executor& executor, const std::vector<Taken>& batch) {
  std::vector<Item*> wanted;
  for (const Taken& one : batch) {
    one.item->status = one.request->wanted();
    if (one.item->status.ok()) wanted.push_back(one.item);
  }
  return wanted.empty() ? absl::OkStatus() : executor.Run(wanted);
}

void Scheduler::Complete(const std::vector<Taken>& batch) {
  for (const auto& [request, item, account, foreseen] : batch) {
    load_ -= LoadOf(*item);
    item->buffers[kStatistics].retained = {};
    if (lost_ && absl::IsUnavailable(item->status) && options_.hand_over(*request, *item)) continue;
    // A released region closes now, and not when a slow client has read its response.
    Item::ForEachBuffer(*item, [](Buffer& buffer) {
      if (!buffer.output || !buffer.is<MessageBytes>()) buffer.location = Scratch{};
    });
    if (!item->retain) item->buffers[kValues].retained = {};
    request->Finish(1);
  }
}

void Scheduler::RunLane(bool small) {
  const MutexLock lock(mutex_);
  Queue& queue = small ? small_ : bulk_;
  while (stopped_.ok()) {
    const std::vector<Taken> batch =
        !alone_ && queue.Ready() ? TakeBatch(queue) : std::vector<Taken>();
    if (batch.empty()) {
      queue.wake.Wait(mutex_);
      continue;
    }
    std::unique_ptr<Executor> executor = std::move(queue.idle.back());
    queue.idle.pop_back();
    ++running_;
    WakeLanes();
    mutex_.Unlock();
    NoteFailure(RunBatch(*executor, batch));
    mutex_.Lock();
    Settle(queue, batch, executor->TakeTimings());
    queue.idle.push_back(std::move(executor));
    --running_;
    WakeLanes();
    batch_ended_.NotifyAll();
    mutex_.Unlock();
    Complete(batch);
    mutex_.Lock();
  }
  // Other devices can use the pinned memory of one that is lost.
  std::vector<std::unique_ptr<Executor>> unused = std::exchange(queue.idle, {});
  mutex_.Unlock();
  unused.clear();
  mutex_.Lock();
}

absl::Status Scheduler::RunAlone(const std::function<absl::Status()>& step) {
  const MutexLock turn(alone_mutex_);
  absl::Status status;
  {
    const MutexLock lock(mutex_);
    const Clock::time_point next_step = Clock::now() + kTurnBetweenSteps;
    while (!(small_.waiting.empty() && bulk_.waiting.empty()) &&
           batch_ended_.WaitUntil(mutex_, next_step)) {
    }
    alone_ = true;
    while (running_ > 0) batch_ended_.Wait(mutex_);
    status = stopped_;
  }
  if (status.ok()) {
    const Watchdog::Guard watch = WatchDevice();
    status = step();
  }
  NoteFailure(status);
  const MutexLock lock(mutex_);
  alone_ = false;
  WakeLanes();
  return status;
}

// A CPU's work can be slow for any length of time, and never hangs.
Watchdog::Guard Scheduler::WatchDevice() {
  if (!device_.info().is_gpu) return nullptr;
  return watchdog_.Watch([this] {
    NoteFailure(
        absl::DataLossError(absl::StrCat("a kernel has run for over ", options_.max_kernel_seconds,
                                         " seconds (--max-kernel-seconds)")));
  });
}

void Scheduler::NoteFailure(const absl::Status& status) {
  if (!IsDeviceLost(status)) return;
  {
    const MutexLock telling(loss_mutex_);
    if (lost_) return;
    {
      const MutexLock lock(mutex_);
      loss_ = status;
    }
    lost_ = true;
    // First, since a client takes the end of its lease to mean that its memory is its own again.
    device_.Abandon(status);
    options_.on_lost(status);
  }
  Stop(absl::UnavailableError(absl::StrCat("the device failed: ", status.message())));
}

absl::Status Scheduler::loss() const {
  const MutexLock lock(mutex_);
  return loss_;
}

void Scheduler::Stop(const absl::Status& why) {
  std::vector<Taken> failed;
  {
    const MutexLock lock(mutex_);
    stopped_.Update(why);
    for (Queue* queue : {&small_, &bulk_}) {
      for (const Waiting& waiting : std::exchange(queue->waiting, {}))
        failed.insert(failed.end(), waiting.items.begin(), waiting.items.end());
      queue->wake.NotifyAll();
    }
  }
  options_.on_queue_depth(-static_cast<int>(failed.size()));
  for (const Taken& taken : failed) taken.item->status = why;
  Complete(failed);
}

}  // namespace quantd
