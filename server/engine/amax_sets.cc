#include "server/engine/amax_sets.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

Item AmaxItemOf(const Item& item) {
  const bool from_file = item.buffers[kValues].is<FileBytes>() || item.source_data.is<FileBytes>();
  Item amax{.cast = item.cast.AmaxPass(),
            .source = item.source,
            .source_data = item.source_data,
            .source_scale = item.source_scale,
            .device = item.device,
            .retain = from_file};
  amax.buffers[kValues] = item.buffers[kValues];
  return amax;
}

// `item`, on the values that `amax` has retained.
Item ReadingRetained(Item item, Item& amax) {
  Buffer& values = item.buffers[kValues];
  values = {.extent = values.extent, .retained = std::exchange(amax.buffers[kValues].retained, {})};
  item.source.reset();
  item.source_data = item.source_scale = {};
  item.device = amax.device;
  return item;
}

class SetRun : public std::enable_shared_from_this<SetRun> {
 public:
  SetRun(Request& request, int64_t pace_bytes, std::function<void(Request&)> submit)
      : request_(request),
        pace_bytes_(pace_bytes),
        submit_(std::move(submit)),
        parts_(request.items.size()) {}

  void FindAmaxes() {
    std::vector<size_t> members;
    for (size_t i = 0; i < parts_.size(); ++i) {
      const Item& item = request_.items[i];
      parts_[i].items = {item.status.ok() ? AmaxItemOf(item) : Item{.status = item.status}};
      if (item.amax_set != 0) members.push_back(i);
    }
    RunParts(std::move(members), &SetRun::CastAll);
  }

 private:
  using Stage = void (SetRun::*)();

  void CastAll() {
    struct Set {
      uint32_t amax = 0;
      absl::Status status;
    };
    std::map<uint32_t, Set> sets;
    for (size_t i = 0; i < parts_.size(); ++i) {
      Set& set = sets[request_.items[i].amax_set];
      set.amax = std::max(set.amax, Part(i).result.amax);
      set.status.Update(About(absl::StrCat("item ", i, " of its amax_set"), Part(i).status));
    }
    std::vector<size_t> all;
    for (size_t i = 0; i < parts_.size(); ++i) {
      Item& item = request_.items[i];
      if (item.amax_set != 0) {
        item.cast.options.amax = FloatFrom(sets[item.amax_set].amax);
        item.result.amax = Part(i).result.amax;
        item.status.Update(Part(i).status);
        item.status.Update(sets[item.amax_set].status);
      }
      const bool retained = item.status.ok() && Part(i).buffers[kValues].retained.size > 0;
      if (retained) retained_.push_back(i);
      Part(i) = retained ? ReadingRetained(item, Part(i)) : item;
      all.push_back(i);
    }
    RunParts(std::move(all), &SetRun::RecastLost);
  }

  // Values that were lost with their device are read again.
  void RecastLost() {
    std::erase_if(retained_, [&](size_t i) { return !absl::IsUnavailable(Part(i).status); });
    for (const size_t i : retained_) Part(i) = request_.items[i];
    RunParts(retained_, &SetRun::End);
  }

  void End() {
    for (size_t i = 0; Item& item : request_.items) {
      Item& done = Part(i++);
      if (item.amax_set != 0) done.result.amax = item.result.amax;
      item = std::move(done);
    }
    request_.Finish(1);
  }

  Item& Part(size_t index) { return parts_[index].items.front(); }

  void RunParts(std::vector<size_t> indices, Stage then) {
    {
      const MutexLock lock(mutex_);
      std::ranges::reverse(indices);
      waiting_ = std::move(indices);
      then_ = then;
    }
    Advance(0, 0);
  }

  // One thread at a time goes round the loop, so parts that end at once do not deepen the stack.
  void Advance(int ended, int64_t ended_bytes) {
    const MutexLock lock(mutex_);
    running_ -= ended;
    running_bytes_ -= ended_bytes;
    if (std::exchange(advancing_, true)) return;
    for (std::function<void()> step; (step = NextStep());) {
      mutex_.Unlock();
      step();
      mutex_.Lock();
    }
    advancing_ = false;
  }

  std::function<void()> NextStep() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (waiting_.empty()) {
      if (running_ > 0 || then_ == nullptr) return nullptr;
      return std::bind_front(std::exchange(then_, nullptr), this);
    }
    Request& part = parts_[waiting_.back()];
    const int64_t bytes = part.items.front().HeldBytes();
    if (running_ > 0 && running_bytes_ + bytes > pace_bytes_) return nullptr;
    waiting_.pop_back();
    ++running_;
    running_bytes_ += bytes;
    part.client = request_.client;
    part.wanted = request_.wanted;
    part.done = [self = shared_from_this(), bytes] { self->Advance(1, bytes); };
    return [this, &part] { submit_(part); };
  }

  Request& request_;
  const int64_t pace_bytes_;
  const std::function<void(Request&)> submit_;
  // One for each item. The stages use these and `retained_` while no part runs.
  std::vector<Request> parts_;
  std::vector<size_t> retained_;

  Mutex mutex_;
  // The next is last.
  std::vector<size_t> waiting_ ABSL_GUARDED_BY(mutex_);
  Stage then_ ABSL_GUARDED_BY(mutex_) = nullptr;
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t running_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool advancing_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

bool HasAmaxSets(const Request& request) {
  return std::ranges::any_of(request.items, [](const Item& item) { return item.amax_set != 0; });
}

int64_t HeldByAmaxSets(const Request& request, int64_t pace_bytes) {
  int64_t all = 0, in_messages = 0, running = pace_bytes;
  for (const Item& item : request.items) {
    all += item.HeldBytes();
    running = std::max(running, item.HeldBytes());
    Item::ForEachBuffer(item, [&](const Buffer& buffer) {
      if (buffer.staged() && !buffer.is<FileBytes>()) in_messages += buffer.extent.bytes();
    });
  }
  return std::min(all, in_messages + running) +
         std::ssize(request.items) * int64_t{sizeof(Request) + sizeof(Item)};
}

void RunAmaxSets(Request& request, int64_t pace_bytes, std::function<void(Request&)> submit) {
  request.unfinished = 1;
  std::make_shared<SetRun>(request, pace_bytes, std::move(submit))->FindAmaxes();
}

}  // namespace quantd
