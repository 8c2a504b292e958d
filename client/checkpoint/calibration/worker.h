// Runs a model's own code, in the Python package's worker.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/checkpoint/job/observer.h"
#include "client/checkpoint/loaders/activations.h"
#include "client/checkpoint/model/model.h"

namespace quantd {

struct ModelRun {
  // A file. Empty for the worker's own choice.
  std::string text;
  // Zero for the default.
  int64_t tokens = 0;
  bool trust_remote_code = false, on_cpu = false;

  // From any spec that has the first three.
  template <class Spec>
  static ModelRun Of(const Spec& spec, bool on_cpu) {
    return {spec.text(), spec.tokens(), spec.trust_remote_code(), on_cpu};
  }
};

struct Calibration {
  // It has no name any more, so nothing of it is left however the job ends.
  File statistics;
  // What the worker says of them.
  Json about;
};

absl::StatusOr<Calibration> Calibrate(const ModelRun& run, const Model& model, Observer& observer);

// How far the predictions of `model` are from those of `original`. Its layers get the activations
// that `server` gives them, or with none, those that the config declares.
absl::StatusOr<Json> Evaluate(const ModelRun& run, const Model& model, const Model& original,
                              const std::optional<Server>& server, Observer& observer);

}  // namespace quantd
