// One try at a job: `quantctl run-stored`, and all that it starts, in a process group of their own.
// client/cli/stored_job.cc is its peer.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "base/reach.h"
#include "quantd/v1/job.pb.h"

namespace quantd {

struct JobTry {
  // quantctl.
  std::string program;
  Reach reach;
  // With none, it concludes the job, as ConcludeJob does.
  std::optional<v1::JobSpec> spec;
  // The job's own folder, which is made if it is not there.
  std::filesystem::path scratch;
  // The id of the GPU that a model is to be run on. Empty for the CPU.
  std::string gpu;

  // Gets each event but the result, with the daemon's credentials taken out.
  std::function<void(const v1::JobEvent&)> on_event;
  // It is asked several times a second. The process then has a few seconds to end by itself.
  std::function<bool()> should_stop;
};

struct TryEnd {
  // Absent if it crashed.
  std::optional<v1::JobResult> result;
  // As "was ended by signal 9".
  std::string how;
  // The end of its stderr.
  std::string output;
};

// No process of an earlier try is left when it starts, even one of an earlier daemon's. None of its
// own is left when it returns, nor any temporary file. They end with this thread too.
absl::StatusOr<TryEnd> RunTry(const JobTry& attempt);

}  // namespace quantd
