#include "client/checkpoint/output/step_result.h"

#include <bit>

namespace quantd {

// As bits, since JSON has no infinity.
Json ResultsAsJson(const std::vector<StepResult>& results) {
  Json steps = Json::array();
  for (const auto& [error, nonfinite, overflows] : results) {
    steps.push_back({std::bit_cast<uint64_t>(error.signal), std::bit_cast<uint64_t>(error.noise),
                     BitsOf(error.worst), nonfinite, overflows});
  }
  return steps;
}

std::optional<std::vector<StepResult>> ResultsFromJson(const Json& steps) try {
  std::vector<StepResult> results;
  for (const Json& step : steps) {
    const CastError error{std::bit_cast<double>(step.at(0).get<uint64_t>()),
                          std::bit_cast<double>(step.at(1).get<uint64_t>()), FloatFrom(step.at(2))};
    results.push_back({error, step.at(3), step.at(4)});
  }
  return results;
} catch (const Json::exception&) {
  return std::nullopt;
}

}  // namespace quantd
