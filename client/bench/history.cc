#include "client/bench/history.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/time/clock.h"
#include "base/hash.h"
#include "base/status_macros.h"
#include "client/bench/stored.h"
#include "re2/re2.h"

namespace quantd::bench {

namespace fs = std::filesystem;

absl::StatusOr<History> History::Open(const fs::path& folder, const std::vector<Run>& runs) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) return ErrnoStatus(error.value(), folder);
  if (access(folder.c_str(), R_OK | W_OK | X_OK) != 0) return ErrnoStatus(errno, folder);
  std::string ids;
  for (const Run& run : runs) ids += run.id;
  // The names sort by time.
  const absl::Time time = runs.back().started.empty() ? absl::Now() : TimeOf(runs.back().started);
  const std::string ending = absl::StrCat("-", Digest(ids).substr(0, 8), ".json");
  History history;
  history.path_ =
      folder / absl::StrCat("sweep-",
                            absl::FormatTime("%Y%m%dT%H%M%E3SZ", time, absl::UTCTimeZone()),
                            ending);
  std::vector<fs::path>& earlier = history.earlier_;
  static const RE2 pattern(R"(sweep-\d{8}T[\d.]+Z-[0-9a-f]+\.json)");
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path name = entry.path().filename();
    if (!RE2::FullMatch(name.native(), pattern)) continue;
    earlier.push_back(entry);
    // Runs with no time are filed under the time when they were first added.
    if (name.native().ends_with(ending)) history.path_ = entry;
  }
  std::erase_if(earlier, [&](const fs::path& path) { return path >= history.path_; });
  std::ranges::sort(earlier);
  if (earlier.size() > kSweepsRead) earlier.erase(earlier.begin(), earlier.end() - kSweepsRead);
  return history;
}

absl::StatusOr<Results> History::Read() const {
  std::vector<Results> parts;
  for (const fs::path& path : earlier_) {
    QD_ASSIGN_OR_RETURN(parts.emplace_back(), ReadResults(path));
    for (DeviceRun& device : parts.back().devices) {
      device.rows.shrink_to_fit();
      for (Row& row : device.rows) std::string().swap(row.json);
    }
  }
  return Results::Merge(std::move(parts));
}

}  // namespace quantd::bench
