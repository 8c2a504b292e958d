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
  // The flags of these names. Each is empty or zero if it was not given.
  std::string text, split, subset, column;
  int64_t tokens = 0;
  bool trust_remote_code = false, on_cpu = false;
  Reach reach;
  bool no_backward = false;

  // The flags.
  Json AsJson() const;
};

struct Calibration {
  // It has no name any more, so nothing of it is left however the job ends.
  File statistics;
  // What the worker says of them.
  Json about;
};

// Any `job` goes into the file, by which a rerun knows it for its own.
absl::StatusOr<Calibration> Calibrate(const ModelRun& run, const Model& model, Observer& observer,
                                      const std::string& job = "");

// How far the predictions of `model` are from those of `original`. Its layers get the activations
// that `server` gives them, or with none, those that the config declares.
absl::StatusOr<Json> Evaluate(const ModelRun& run, const Model& model, const Model& original,
                              const std::optional<Server>& server, Observer& observer);

}  // namespace quantd
