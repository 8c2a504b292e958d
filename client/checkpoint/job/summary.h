// What a quantize, dequantize or cast did, or with no outcome what it would do.
#pragma once

#include <optional>
#include <string>

#include "client/checkpoint/choose/target.h"
#include "client/checkpoint/output/runner.h"

namespace quantd {

void Warn(std::string_view text);

// A line with the overall error and the worst tensor's. Empty if nothing was lost.
std::string DescribeError(const Plan& plan, const std::vector<CastError>& errors);

Config ErrorAsJson(const CastError& error);
// A line for each adaptation and each loader.
std::string DescribeVerdicts(const Plan& plan);

struct Summary {
  Plan plan;
  std::string destination;
  std::optional<JobPart> part;
  std::optional<Outcome> outcome;
  std::string devices;
  double seconds = 0;
  std::optional<HubOrigin> hub;
  // Of a quantize.
  std::optional<Target> target;

  // The tensors that held a NaN or an infinity, where the plan allows that.
  std::vector<std::string> Nonfinite() const;
  // Adds to the plan's warnings too.
  void WarnOfOverflows();
  std::string AsText() const;
  // Has every tensor's fate and error.
  std::string AsJson() const;
};

}  // namespace quantd
