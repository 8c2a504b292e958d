// Carries steps out. There is one pipeline, whether the bytes travel or stay on shared storage.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/output/output_file.h"
#include "client/checkpoint/output/step_result.h"
#include "client/checkpoint/steps/plan.h"
#include "client/client.h"

namespace quantd {

// The bytes that a pipeline's `progress` will be told of for these steps.
int64_t WorkBytes(std::span<const Step> steps);

// Thread-safe.
class Pipeline {
 public:
  Pipeline(const Plan& plan, const Client& client, Client::Progress progress);

  // Whether the daemons open the source's files themselves.
  bool shared_input() const { return shared_input_; }

  // Fills `output`, which holds these steps of the plan. With `shared`, the daemons write it.
  absl::StatusOr<std::vector<StepResult>> Write(std::span<const Step> steps,
                                                const OutputFile& output, bool shared) const;
  // Writes nothing. Every step is a quantize or a comparison.
  absl::StatusOr<std::vector<CastError>> Measure() const;

 private:
  struct Sink;
  struct Scales;

  absl::StatusOr<std::vector<StepResult>> Run(std::span<const Step> steps, const Sink& sink) const;
  absl::Status WriteRound(std::span<const Step> steps, const Sink& sink,
                          std::span<StepResult> results,
                          std::map<std::string_view, const TensorEntry*>& suspects) const;
  absl::Status CastAll(std::span<const Step> steps, const Sink& sink,
                       std::span<StepResult> results) const;
  // Gives each of these steps that has a partner outside them the amax of its fused set.
  absl::StatusOr<std::map<const Step*, float>> FindAmaxes(std::span<const Step> steps) const;
  bool HasPartnerOutside(const Step& step, std::span<const Step> steps) const;
  absl::StatusOr<bool> MayOverflow(const Dequantize& dequantize) const;
  InFile Locate(const SourceTensor& tensor) const;
  absl::StatusOr<Job> Reading(const Step& step, const Cast& cast, Scales& scales) const;

  const Plan& plan_;
  const Client& client_;
  const Client::Progress progress_;
  bool shared_input_;
  // The steps of each fused set that shares an amax.
  std::multimap<std::string_view, const Step*> sets_;
};

}  // namespace quantd
