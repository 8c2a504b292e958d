#include "client/checkpoint/output/output.h"

#include "base/status_macros.h"
#include "client/checkpoint/output/folder_output.h"
#include "client/checkpoint/output/store_output.h"

namespace quantd {

absl::StatusOr<std::unique_ptr<Output>> Output::Open(const Location& destination,
                                                     const OutputOptions& options,
                                                     const StoreOpener& open_store) {
  if (destination.bucket().empty()) return NewFolderOutput(destination, options);
  QD_ASSIGN_OR_RETURN(std::shared_ptr<const Store> store, open_store(destination.bucket()));
  return NewStoreOutput(std::move(store), destination, options);
}

absl::Status Occupied(const Location& destination, const OutputOptions& options) {
  return Invalid(destination.shown(), " exists",
                 options.in_parts ? ", and is not this job's whole output" : "",
                 "; give --overwrite to replace it");
}

absl::Status WouldDelete(const Location& destination, const std::string& stranger) {
  return Invalid(destination.shown(), " holds ", stranger,
                 ", which --overwrite would delete; move that, or remove it all yourself");
}

absl::Status HasAnotherJob(const Location& destination) {
  return Invalid(destination.shown(),
                 " has the unfinished work of a job with another source or other options; let that "
                 "finish, or give --overwrite to discard it");
}

absl::Status LostAFinishedFile() {
  return absl::AbortedError("a finished file was changed or removed before the job ended");
}

}  // namespace quantd
