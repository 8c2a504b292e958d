// Questions about what a daemon can reach.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "base/thread_pool.h"
#include "client/connection.h"
#include "client/job.h"

namespace quantd {

// See Client::Shares.
bool SharesFile(const Fleet& fleet, ThreadPool& pool, const InFile& file, bool write);

// Finds the daemons that hold regions, whichever connection or process has their leases.
// Thread-safe.
class RegionHomes {
 public:
  // Null if the job names no region.
  absl::StatusOr<const Connection*> Find(const Fleet& fleet, const Job& job);

 private:
  absl::StatusOr<const Connection*> Find(const Fleet& fleet, const std::string& region);

  Mutex mutex_;
  // A name is random, and is never given again, so an entry cannot go wrong.
  std::unordered_map<std::string, const Connection*> known_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd
