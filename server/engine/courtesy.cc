#include "server/engine/courtesy.h"

#include <sched.h>

#include <optional>
#include <system_error>
#include <thread>

#include "base/mutex.h"

namespace quantd {
namespace {

constexpr std::chrono::seconds kAfterSmallCall(2), kRest(10);
// A copy takes a millisecond or two.
constexpr std::chrono::milliseconds kStarved(200);

class IdleThread {
 public:
  IdleThread() = default;
  IdleThread(const IdleThread&) = delete;
  IdleThread& operator=(const IdleThread&) = delete;
  ~IdleThread() { Give(nullptr); }

  void Run(const std::function<void()>& work) {
    Give(&work);
    const MutexLock lock(mutex_);
    while (given_) done_.Wait(mutex_);
  }

 private:
  // Null ends the thread.
  void Give(const std::function<void()>* work) {
    {
      const MutexLock lock(mutex_);
      work_ = work, given_ = true;
    }
    wake_.NotifyOne();
  }

  void Serve() {
    const sched_param none{};
    sched_setscheduler(0, SCHED_IDLE, &none);
    for (;; done_.NotifyOne()) {
      const MutexLock lock(mutex_);
      while (!given_) wake_.Wait(mutex_);
      if (work_ == nullptr) return;
      (*work_)();
      given_ = false;
    }
  }

  Mutex mutex_;
  CondVar wake_, done_;
  const std::function<void()>* work_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool given_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_{[this] { Serve(); }};
};

}  // namespace

void Courtesy::NoteSmallCall() {
  wanted_until_.store(now_() + kAfterSmallCall, std::memory_order_relaxed);
}

void Courtesy::Run(const std::function<void()>& copy) {
  thread_local std::optional<IdleThread> helper;
  const Clock::time_point start = now_();
  const bool yields = start < wanted_until_.load() && start >= resting_until_.load();
  try {
    if (yields && !helper) helper.emplace();
  } catch (const std::system_error& /*no thread*/) {
    resting_until_ = start + kRest;
  }
  if (!yields || !helper) {
    copy();
    return;
  }
  helper->Run(copy);
  if (const Clock::time_point end = now_(); end - start > kStarved) resting_until_ = end + kRest;
}

}  // namespace quantd
