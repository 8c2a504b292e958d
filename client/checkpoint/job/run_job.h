// The one way to run a command on a checkpoint. It has no global state, and prints nothing.
#pragma once

#include "absl/status/statusor.h"
#include "client/checkpoint/job/observer.h"
#include "client/checkpoint/job/report.h"
#include "client/checkpoint/job/resources.h"
#include "quantd/v1/job.pb.h"

namespace quantd {

// Its stages come in the order of v1::JobStage::Kind, and whatever can be refused is refused before
// anything slow or destructive. A failure is kInvalidArgument if no retry can help, and kCancelled
// if the observer stopped it.
absl::StatusOr<Report> RunJob(const v1::JobSpec& spec, const Resources& resources,
                              Observer& observer);

// For a job with a journal that has failed or is cancelled, and is not to be run again. If some run
// has published its output all the same, this gives the report. Otherwise it removes what the runs
// have left at the destination, and fails with kNotFound.
absl::StatusOr<Report> ConcludeJob(const Resources& resources, Observer& observer);

}  // namespace quantd
