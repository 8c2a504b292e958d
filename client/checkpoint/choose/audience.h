// Whom a checkpoint is for.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/loaders/gpus.h"
#include "client/checkpoint/loaders/view.h"
#include "quantd/v1/job.pb.h"

namespace quantd {

struct Audience {
  // The loaders that must take it. Empty for no promise.
  std::vector<Loader> loaders;
  // --for none: it may be written though a loader would take wrong weights from it.
  bool unguarded = false;
  // Of the engines' tensor parallelism.
  int64_t ranks = 1;
  // Where the engines will serve it, as the user named that, and as generations.
  std::vector<std::string> cards;
  std::vector<Generation> gpus;

  // From a spec's `loaders`, `gpus` and any `tp`.
  template <class Spec>
  static absl::StatusOr<Audience> Of(const Spec& spec) {
    int64_t ranks = 1;
    if constexpr (requires { spec.tp(); }) ranks = spec.has_tp() ? spec.tp() : 1;
    return Parse({spec.loaders().begin(), spec.loaders().end()},
                 {spec.gpus().begin(), spec.gpus().end()}, ranks);
  }
  static absl::StatusOr<Audience> Parse(const std::vector<std::string>& loaders,
                                        std::vector<std::string> cards, int64_t ranks);
  void WriteTo(v1::QuantizeSpec& spec) const;

  // The same ranks and GPUs.
  Audience With(std::vector<Loader> others) const;
  // Whether it names some loader, and not transformers.
  bool engines_only() const { return !loaders.empty() && loaders.back() != Loader::kTransformers; }
};

}  // namespace quantd
