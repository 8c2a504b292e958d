#include "client/amax_sets.h"

#include <algorithm>
#include <map>
#include <string_view>

namespace quantd {
namespace {

// Writing one file is slower than reading many, so fewer sets at once would lose more time than
// the second reading takes.
constexpr int64_t kSetsAtOnce = 3;

// A call also takes a few times its values of a daemon's budget, and at most a sixteenth of it.
// Counted so, a client's calls leave half of the budget free.
constexpr int64_t kBudgetFactor = 5, kCallsAtOnce = 8;

int64_t TravellingBytes(const Job& job, const Window& window, bool is_source = false) {
  int64_t bytes = job.source ? TravellingBytes(*job.source, window, true) : 0;
  const Cast cast{job.cast.kernel, window, job.cast.options};
  for (const Part part : kParts) {
    if ((job.Reads(part) || (job.Writes(part) && !is_source)) && Travels(job.places[part]))
      bytes += cast.ExtentOf(part).bytes();
  }
  return bytes;
}

bool UsesRegions(const Job& job) {
  return (job.source && UsesRegions(*job.source)) ||
         std::ranges::any_of(job.places, [](const Place& place) {
           return std::holds_alternative<InRegion>(place.where);
         });
}

}  // namespace

std::vector<AmaxSet> AmaxSetsOf(std::span<const Job> jobs) {
  std::vector<AmaxSet> sets;
  std::map<std::string_view, size_t> named;
  for (size_t i = 0; i < jobs.size(); ++i) {
    size_t set = sets.size();
    if (!jobs[i].amax_set.empty() && jobs[i].cast.NeedsAmaxPass())
      set = named.emplace(jobs[i].amax_set, set).first->second;
    if (set == sets.size()) sets.emplace_back();
    sets[set].push_back(i);
  }
  return sets;
}

std::vector<std::span<Slab>> Inseparable(std::span<Slab> slabs) {
  std::vector<std::span<Slab>> runs;
  for (Slab& slab : slabs) {
    if (slab.amax_set != 0 && !runs.empty() && runs.back()[0].amax_set == slab.amax_set) {
      runs.back() = {runs.back().data(), runs.back().size() + 1};
    } else {
      runs.emplace_back(&slab, 1);
    }
  }
  return runs;
}

RetainedRoom::RetainedRoom(const Fleet& fleet) {
  for (const auto& daemon : fleet.connections()) {
    const int64_t bytes = daemon->info().limits().retained_bytes() * daemon->info().devices_size();
    least_ = std::min(least_, bytes);
    free_ += bytes;
  }
}

bool RetainedRoom::Suits(std::span<const Slab> set, int64_t message_bytes) const {
  int64_t values = 0, travelling = 0;
  for (const Slab& slab : set) {
    const Job& job = *slab.job;
    // Statistics go with every slab, and a region costs nothing to read again.
    if (job.statistics || job.cast.kernel.hadamard || job.cast.kernel.fused != FusedOp::kNone ||
        UsesRegions(job))
      return false;
    values += slab.cast.ExtentOf(kValues).bytes();
    travelling += TravellingBytes(job, slab.cast.window);
  }
  return values < least_ / kSetsAtOnce && travelling <= message_bytes;
}

std::shared_ptr<void> RetainedRoom::Take(std::span<const Slab> call) {
  int64_t bytes = 0;
  for (const Slab& slab : call)
    bytes += slab.amax_set == 0 ? 0 : slab.cast.ExtentOf(kValues).bytes();
  if (bytes == 0) return nullptr;
  bytes = std::min(std::clamp(least_ / kCallsAtOnce, bytes, kBudgetFactor * bytes), least_);
  const MutexLock turn(turn_);
  const MutexLock lock(mutex_);
  while (free_ < bytes) given_back_.Wait(mutex_);
  free_ -= bytes;
  return {nullptr, [this, bytes](void* /*none*/) {
            const MutexLock lock(mutex_);
            free_ += bytes;
            given_back_.NotifyOne();
          }};
}

}  // namespace quantd
