// Where a quantize gets its statistics: a file, a run of the model, or an earlier run of the job.
#pragma once

#include <atomic>
#include <future>
#include <optional>

#include "absl/status/statusor.h"
#include "client/checkpoint/calibration/statistics.h"
#include "client/checkpoint/job/context.h"
#include "client/checkpoint/output/parts.h"
#include "client/checkpoint/steps/plan.h"

namespace quantd {

struct Gathered {
  Statistics statistics;
  // An earlier run of the job had left them with the output.
  bool resumed = false;
};

// Those in a file that the spec names. Only the model's headers are checked against them.
absl::StatusOr<Statistics> OpenStatistics(const std::string& path, const Model& model,
                                          const JobContext& job);

// Runs the model. Unless it is a dry run, they stay with the output until that is published.
absl::StatusOr<Gathered> GatherStatistics(const v1::QuantizeSpec& spec, const Model& model,
                                          Output& output, const JobContext& job);

// Whether GatherStatistics would give these again, if the weights are theirs.
absl::StatusOr<bool> AreOfRun(const Statistics& statistics, const ModelRun& run,
                              const Model& model);

// Reads a model to see that some statistics are its own, while the job gets its daemons ready. A
// part of a job reads only what its own files are made of. The arguments must outlive this.
class WeightsCheck {
 public:
  WeightsCheck(const Statistics& statistics, const Model& model, const Plan& plan,
               std::optional<JobPart> part, Observer& observer);
  WeightsCheck(const WeightsCheck&) = delete;
  WeightsCheck& operator=(const WeightsCheck&) = delete;
  ~WeightsCheck() { abandoned_ = true; }

  absl::Status Wait() const { return result_.get(); }

 private:
  std::atomic<bool> abandoned_ = false;
  std::shared_future<absl::Status> result_;
};

}  // namespace quantd
