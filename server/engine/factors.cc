#include "server/engine/factors.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <memory>
#include <mutex>

#include "base/hash.h"
#include "base/mutex.h"
#include "base/rows.h"
#include "base/status_macros.h"
#include "kernels/statistics.h"

namespace quantd {
namespace {

// About 64 MiB, with their statistics.
constexpr size_t kKeptColumns = 72'000;

struct Entry {
  InputStatistics statistics;
  int64_t block = 1;
  std::once_flag derived;
  absl::Status status;
  std::vector<ColumnFactors> factors;
};

class RecentEntries {
 public:
  std::shared_ptr<Entry> Find(InputStatistics statistics, int64_t block) {
    const MutexLock lock(mutex_);
    const auto found = std::ranges::find_if(entries_, [&](const std::shared_ptr<Entry>& entry) {
      return entry->block == block && entry->statistics == statistics;
    });
    if (found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
      return *found;
    }
    std::shared_ptr<Entry> entry =
        entries_.emplace_front(std::make_shared<Entry>(std::move(statistics), block));
    for (columns_ += Cost(*entry); columns_ > kKeptColumns; entries_.pop_back())
      columns_ -= Cost(*entries_.back());
    return entry;
  }

 private:
  // The floor keeps the list short.
  static size_t Cost(const Entry& entry) {
    return std::max<size_t>(entry.statistics.mean_squares.size(), 512);
  }

  Mutex mutex_;
  std::list<std::shared_ptr<Entry>> entries_ ABSL_GUARDED_BY(mutex_);
  size_t columns_ ABSL_GUARDED_BY(mutex_) = 0;
};

template <class Number>
std::vector<Number> Numbers(const absl::Cord& bytes) {
  std::vector<Number> numbers(bytes.size() / sizeof(Number));
  const auto size = static_cast<int64_t>(numbers.size() * sizeof(Number));
  CopyFromCord(bytes, size, {reinterpret_cast<uint8_t*>(numbers.data()), size}, {1, size});
  return numbers;
}

}  // namespace

absl::Status WriteFactors(const StatisticsBytes& bytes, uint8_t* to) {
  if (bytes.checksum && *bytes.checksum != Checksum({bytes.mean_squares, bytes.low_rank}))
    return absl::DataLossError("the request's statistics do not match their checksum");
  InputStatistics statistics{Numbers<float>(bytes.mean_squares), Numbers<uint16_t>(bytes.low_rank)};
  const int64_t columns = std::ssize(statistics.mean_squares);
  if (columns == 0) return statistics.Check(0);

  static auto* const recent = new RecentEntries;
  const std::shared_ptr<Entry> entry = recent->Find(std::move(statistics), bytes.block);
  std::call_once(entry->derived, [&] {
    entry->status = entry->statistics.Check(columns);
    if (entry->status.ok()) entry->factors = entry->statistics.Factors(entry->block);
  });
  QD_RETURN_IF_ERROR(entry->status);
  std::memcpy(to, entry->factors.data(), entry->factors.size() * sizeof(ColumnFactors));
  return absl::OkStatus();
}

}  // namespace quantd
