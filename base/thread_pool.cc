#include "base/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <atomic>

namespace quantd {

int AvailableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

struct ThreadPool::Loop {
  const std::function<void(int64_t)>& body;
  const int64_t count;
  std::atomic<int64_t> next = 0;
  int helpers = 0;

  void Drain() {
    for (int64_t index = next++; index < count; index = next++) body(index);
  }
};

ThreadPool::ThreadPool(int threads) {
  for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { Work(); });
}

ThreadPool::~ThreadPool() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
}

void ThreadPool::For(int64_t count, const std::function<void(int64_t)>& body) {
  Loop loop{body, count};
  if (count <= 1 || workers_.empty()) {
    loop.Drain();
    return;
  }
  std::unique_lock lock(mutex_);
  loops_.push_back(&loop);
  lock.unlock();
  for (int64_t i = std::min(count - 1, std::ssize(workers_)); i > 0; --i) wake_.notify_one();
  loop.Drain();
  lock.lock();
  loops_.remove(&loop);
  helper_left_.wait(lock, [&] { return loop.helpers == 0; });
}

absl::Status ThreadPool::ForUntilError(int64_t count,
                                       const std::function<absl::Status(int64_t)>& body) {
  std::atomic<bool> failed = false;
  absl::Status first;
  For(count, [&](int64_t index) {
    if (failed) return;
    const absl::Status status = body(index);
    if (!status.ok() && !failed.exchange(true)) first = status;
  });
  return first;
}

void ThreadPool::Work() {
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [this] { return stopping_ || !loops_.empty(); });
    if (stopping_) return;
    Loop* loop = *std::ranges::min_element(loops_, {}, &Loop::helpers);
    ++loop->helpers;
    lock.unlock();
    loop->Drain();
    lock.lock();
    loops_.remove(loop);
    if (--loop->helpers == 0) helper_left_.notify_all();
  }
}

}  // namespace quantd
