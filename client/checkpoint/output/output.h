// Where a job's files go. A reader finds what was there before, then perhaps nothing that loads,
// and then the whole of the new output.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "base/location.h"
#include "client/checkpoint/output/manifest.h"
#include "client/checkpoint/storage/store.h"

namespace quantd {

struct OutputOptions {
  // Otherwise the output is one file.
  bool is_folder = true;
  // Replaces a file or an earlier checkpoint, and the unfinished work of another job.
  bool overwrite = false;
  // Other processes do other parts of the same job, and the last to finish publishes it.
  bool in_parts = false;
  std::function<void(const std::string&)> warn = [](const std::string& /*warning*/) {};
  // Nothing may be written beside the destination, which is a folder on disk.
  bool in_place = false;
};

// A run calls Check; then Begin; then for each file Finished, or Start and Commit; and last Publish
// or Abandon. Only the calls for a file may overlap. Any number of runs, of any jobs, may have one
// destination at once, and may be killed at any point. tests/outputs holds each kind to this.
class Output {
 public:
  using Entry = Manifest::Entry;

  // It reads and writes nothing yet.
  static absl::StatusOr<std::unique_ptr<Output>> Open(const Location& destination,
                                                      const OutputOptions& options,
                                                      const StoreOpener& open_store);
  virtual ~Output() = default;

  // Refuses what Begin would, whichever job this turns out to be, and writes nothing.
  virtual absl::Status Check(const Manifest& outline) const = 0;
  // These two are for a job that takes long to find out which it is. The first refuses what Begin
  // would while another run is at work, and the second what it would of a job that has not begun.
  virtual absl::Status CheckIdle() const { return absl::OkStatus(); }
  virtual absl::Status CheckUnclaimed() const { return absl::OkStatus(); }

  // A folder keeps one file of statistics for a rerun, from before Begin until any job is
  // published.
  virtual absl::Status KeepStatistics(const File& /*file*/,
                                      const std::function<absl::Status()>& /*go_on*/) {
    return absl::OkStatus();
  }
  virtual absl::StatusOr<File> KeptStatistics() const { return absl::NotFoundError(""); }
  virtual void DropStatistics() {}

  // Whether this very output has been published there, and every file is still as it was then.
  virtual absl::StatusOr<bool> IsPublished(const Manifest& manifest) const = 0;
  // Takes the destination for this job. `manifest` must outlive the calls below.
  virtual absl::Status Begin(const Manifest& manifest) = 0;

  // A folder that holds every started file, and that a daemon may be let into. Empty for none.
  virtual std::string DataRoot() const { return ""; }
  // `to_fill` is how many it takes to keep the daemons and fast storage busy.
  virtual int FilesAtOnce(int to_fill) const { return to_fill; }
  // Waits while another run is at work on the file, and holds that turn while the result is open.
  virtual File TakeTurn(const Entry& /*entry*/) const { return {}; }

  // What some run of this job gave Commit, if the file is still as that left it.
  virtual absl::StatusOr<std::optional<Json>> Finished(const Entry& entry) const = 0;
  // An empty file, which goes with the result unless it has been committed.
  virtual absl::StatusOr<std::shared_ptr<const File>> Start(const Entry& entry) const = 0;
  // The file is then finished for every run of this job, and no reader sees it yet.
  virtual absl::Status Commit(const Entry& entry, const File& file, const Json& results,
                              const std::function<absl::Status()>& go_on) = 0;

  // Every file of weights must be finished. Adds the others, checks the whole, and makes it appear.
  // Returns false if another run of this job has done so.
  virtual absl::StatusOr<bool> Publish(const std::function<absl::Status()>& go_on) = 0;

  // After a failure. Returns whether finished files remain, for a rerun or for the other parts.
  virtual bool Abandon(bool rerun_may_help) = 0;
  // Removes this job's unfinished work, once IsPublished has said that nobody needs it.
  virtual void Discard(const Manifest& manifest) = 0;

  // The rest is for a later run to see to one that was killed, without planning again. It has that
  // run's manifest, less the means to open files.
  //
  // Whether some run has left work of this job's. It is asked before Begin.
  virtual bool HasWorkOf(const Manifest& /*manifest*/) const { return false; }
  // What tells this run's finished weights from any others. It is asked just before Publish.
  virtual Json Stamps() const { return {}; }
  // Whether the run that gave these stamps has published.
  virtual absl::StatusOr<bool> HasPublished(const Manifest& manifest,
                                            const Json& /*stamps*/) const {
    return IsPublished(manifest);
  }
  // Removes that run's unfinished work, unless it had begun to replace the destination's files:
  // only a rerun can mend those. Returns false then.
  virtual bool Clear(const Manifest& manifest) = 0;
};

// The refusals that every kind of output words alike.
absl::Status Occupied(const Location& destination, const OutputOptions& options);
absl::Status WouldDelete(const Location& destination, const std::string& stranger);
absl::Status HasAnotherJob(const Location& destination);
absl::Status LostAFinishedFile();

}  // namespace quantd
