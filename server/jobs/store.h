// The jobs on disk. Under DIR/jobs, each has a folder that is named by its id:
//
//   job.json      its JobRecord. A folder with none is no job
//   result.json   its whole JobResult, once it has ended
//   scratch/      until then: its journal, its lock and its temporary files
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "record.pb.h"

namespace quantd {

inline bool HasEnded(const v1::Job& job) { return job.state() >= v1::Job::STATE_DONE; }

// Calls for different jobs may overlap.
class JobStore {
 public:
  static constexpr int kVersion = 1;

  static std::filesystem::path FolderIn(const std::string& state_dir);
  // Refuses a folder that another daemon has open.
  static absl::StatusOr<JobStore> Open(const std::string& state_dir);

  // Where the daemon listens for its jobs' processes, and the same as they know it. A socket's path
  // must be short, and the folder's need not be.
  std::string ListenAddress() const;
  static std::string AddressFromScratch();

  // Every job, in no order, and removes what is none. A record that cannot be read is left as it
  // is, and stands as a job that has failed, with no version.
  absl::StatusOr<std::vector<JobRecord>> Load() const;
  // These are on disk when they return.
  absl::Status Add(const JobRecord& record) const;
  absl::Status Save(const JobRecord& record) const;
  absl::Status SaveResult(const std::string& id, const v1::JobResult& result) const;

  absl::StatusOr<v1::JobResult> ReadResult(const std::string& id) const;
  void Remove(const std::string& id) const;

  std::filesystem::path ScratchOf(const std::string& id) const { return path_ / id / "scratch"; }
  void RemoveScratch(const std::string& id) const;

 private:
  std::filesystem::path path_;
  File folder_, lock_;
};

}  // namespace quantd
