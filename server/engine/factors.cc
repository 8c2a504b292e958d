#include "server/engine/factors.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/hash.h"
#include "base/rows.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

// This keeps the list short.
constexpr int64_t kLeastEntryBytes = 256 << 10;

template <class Number>
std::vector<Number> Numbers(const absl::Cord& bytes) {
  std::vector<Number> numbers(bytes.size() / sizeof(Number));
  const auto size = static_cast<int64_t>(numbers.size() * sizeof(Number));
  CopyFromCord(bytes, size, {reinterpret_cast<uint8_t*>(numbers.data()), size}, {1, size});
  return numbers;
}

int64_t FactorBytes(const InputStatistics& statistics) {
  return std::ssize(statistics.mean_squares) * int64_t{sizeof(ColumnFactors)};
}

}  // namespace

absl::StatusOr<InputStatistics> ReadStatistics(const StatisticsBytes& bytes) {
  if (bytes.checksum && *bytes.checksum != Checksum({bytes.mean_squares, bytes.low_rank}))
    return absl::DataLossError("the request's statistics do not match their checksum");
  InputStatistics statistics{Numbers<float>(bytes.mean_squares), Numbers<uint16_t>(bytes.low_rank)};
  QD_RETURN_IF_ERROR(statistics.Check(std::ssize(statistics.mean_squares)));
  return statistics;
}

struct FactorCache::Entry {
  const InputStatistics statistics;
  const int64_t block;
  const Memory memory;
  Mutex mutex;
  bool filled ABSL_GUARDED_BY(mutex) = false;
};

absl::StatusOr<std::shared_ptr<FactorCache::Entry>> FactorCache::EntryOf(InputStatistics statistics,
                                                                         int64_t block) {
  const MutexLock lock(mutex_);
  const auto found = std::ranges::find_if(entries_, [&](const std::shared_ptr<Entry>& entry) {
    return entry->block == block && entry->statistics == statistics;
  });
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
    return *found;
  }
  const int64_t bytes = std::max(FactorBytes(statistics), kLeastEntryBytes);
  Memory memory = pool_.Take(bytes);
  for (; memory.size == 0 && !entries_.empty(); memory = pool_.Take(bytes)) entries_.pop_back();
  // Running batches hold the pool. Only one entry at a time is outside it.
  if (memory.size == 0) {
    QD_ASSIGN_OR_RETURN(memory, device_.Allocate(bytes));
  }
  return entries_.emplace_front(
      std::make_shared<Entry>(std::move(statistics), block, std::move(memory)));
}

absl::StatusOr<Memory> FactorCache::Find(InputStatistics statistics, int64_t block, Upload upload) {
  QD_ASSIGN_OR_RETURN(const std::shared_ptr<Entry> entry, EntryOf(std::move(statistics), block));
  const MutexLock lock(entry->mutex);
  if (!entry->filled) {
    std::vector<ColumnFactors> factors = entry->statistics.Factors(block);
    QD_RETURN_IF_ERROR(
        upload(entry->memory.data(), factors.data(), FactorBytes(entry->statistics)));
    entry->filled = true;
  }
  return entry->memory;
}

}  // namespace quantd
