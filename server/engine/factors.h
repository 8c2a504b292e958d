// Turns a request's statistics into what the kernels read.
#pragma once

#include <cstdint>
#include <list>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "kernels/statistics.h"
#include "server/engine/retained_memory.h"
#include "server/engine/work.h"

namespace quantd {

// A failure is the request's.
absl::StatusOr<InputStatistics> ReadStatistics(const StatisticsBytes& bytes);

// Every slab of a tensor brings the same statistics. Their factors are often larger than the slab,
// and slower to derive than it is to cast, so the latest stay on the device. Thread-safe.
class FactorCache {
 public:
  // Copies bytes to the device, and waits for them.
  using Upload = absl::FunctionRef<absl::Status(uint8_t* to, void* from, int64_t bytes)>;

  // The default has room for a tensor of each file that a job writes at once.
  explicit FactorCache(Device& device, int64_t bytes = int64_t{128} << 20)
      : device_(device), pool_(device, bytes) {}

  // A ColumnFactors for each column, where `block` share a scale. A failure is the device's.
  absl::StatusOr<Memory> Find(InputStatistics statistics, int64_t block, Upload upload);

 private:
  struct Entry;

  absl::StatusOr<std::shared_ptr<Entry>> EntryOf(InputStatistics statistics, int64_t block);

  Device& device_;
  RetainedMemory pool_;
  Mutex mutex_;
  // The latest is first.
  std::list<std::shared_ptr<Entry>> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd
