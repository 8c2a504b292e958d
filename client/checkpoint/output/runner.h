// Writes a plan's files to an output, several at a time, and publishes it when they are all there.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/job/observer.h"
#include "client/checkpoint/job/resources.h"
#include "client/checkpoint/output/output.h"
#include "client/checkpoint/output/parts.h"
#include "client/checkpoint/output/step_result.h"

namespace quantd {

struct Written {
  // For each step. Absent if another run wrote its file, or will.
  std::vector<std::optional<StepResult>> results;
  // Files that this run wrote, and those of its own that an earlier run had finished.
  int64_t written_files = 0, resumed_files = 0;
  // Whether the destination is there now and has been checked, and whether this run put it there.
  bool complete = false, published = false;
  // Whether the daemons opened the files themselves.
  bool shared_input = false, shared_output = false;
  // As "NVIDIA H100 80GB HBM3 x8". For the CPU it says why there is no GPU.
  std::string devices;
};

// For a caller that sees to a failed run's files itself. It is told before a run takes the
// destination, and before it publishes.
struct Milestones {
  std::function<absl::Status(const Manifest&)> begin;
  std::function<absl::Status(const Written&)> publish;
};

// With no `milestones`, a failure says what has become of the finished files.
absl::StatusOr<Written> WritePlan(const Plan& plan, const Model& source,
                                  std::optional<JobPart> part, Output& output,
                                  const Resources& resources, Observer& observer,
                                  const std::optional<Milestones>& milestones);

// Publishes a copy of `file`, where the output is one file.
absl::Status WriteCopy(const File& file, Output& output, Observer& observer,
                       const std::optional<Milestones>& milestones);

}  // namespace quantd
