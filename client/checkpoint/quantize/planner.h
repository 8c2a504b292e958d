// Plans a quantize: chooses each layer's scheme, and turns that into steps, a config and a card.
#pragma once

#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "client/checkpoint/calibration/statistics.h"
#include "client/checkpoint/choose/target.h"
#include "client/checkpoint/steps/plan.h"

namespace quantd {

// What is known of a model beyond its headers.
struct Evidence {
  // Tensors that have been measured, and must be left unquantized.
  std::set<std::string> too_lossy;
  // May be null.
  const Statistics* statistics = nullptr;
  // No weight is read to estimate an input's range, so the plan can be shown and not carried out.
  bool headers_only = false;
};

// With what the target takes over from this source: its KV scales.
absl::StatusOr<Target> TargetFor(const Model& model, const Target& target);

// The model may be quantized itself.
absl::StatusOr<Plan> PlanQuantize(const Model& model, const Target& target,
                                  const Evidence& evidence = {});

}  // namespace quantd
