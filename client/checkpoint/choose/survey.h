// Which of a model's tensors could be quantized, and the layers that they make.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/choose/chooser.h"
#include "client/checkpoint/choose/layers.h"
#include "client/checkpoint/choose/patterns.h"
#include "client/checkpoint/choose/wishes.h"

namespace quantd {

struct Choice {
  const Step* wide = nullptr;
  // Null if it is of no layer.
  const Layer* layer = nullptr;
  Reason reason = Reason::kNone;
  // To its layer's scheme. With a reason too, the source has it so already.
  bool quantized = false;
  // Those that share a tensor-wide scale have the same. Empty for none.
  std::string fused_set;
};

class Chooser {
 public:
  // `wide` are the steps that write the model unquantized.
  static absl::StatusOr<Chooser> Survey(const Model& model, const Architecture& architecture,
                                        const Request& request, std::vector<Step> wide,
                                        std::vector<std::string>& warnings);

  Drafter MakeDrafter() const { return {model_, architecture_, layers_, given_}; }
  // Each of the output's weights, as it would be unquantized, with what `draft` makes of it.
  std::vector<Choice> Choices(const Drafter& drafter, const Draft& draft) const;

 private:
  struct Weight {
    Step wide;
    ModuleInfo info;
    // The matrices of a stack that can be split.
    std::vector<Step> parts;
    std::optional<size_t> layer;
    std::optional<Wish> wish;
  };

  Chooser(const Model& model, const Architecture& architecture, const Request& request)
      : model_(model), architecture_(architecture), request_(request) {}

  Reason UsersReason(const Step& step, SkipList& skip) const;
  Reason OwnReason(const Weight& weight, SkipList& skip) const;
  absl::Status Split(Weight& weight, SkipList& skip) const;
  void KeepFusedExperts();
  absl::Status FindLayers(Wishes& wishes);
  absl::Status AddWish(const Weight& weight, Wishes& wishes, std::map<size_t, std::string>& firsts);
  bool SplitsKept(const Weight& weight) const;
  void AddKept(const Weight& weight, const Layer& layer, Reason reason,
               std::vector<Choice>& choices) const;

  const Model& model_;
  const Architecture& architecture_;
  const Request& request_;
  std::vector<Weight> weights_;
  std::vector<Layer> layers_;
  std::vector<Given> given_;
};

}  // namespace quantd
