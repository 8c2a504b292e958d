// Choices of a scheme for each layer. They are cheap to make and to judge, so a job tries several
// before it plans any step.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/checkpoint/loaders/verdict.h"
#include "client/checkpoint/steps/step.h"
#include "client/checkpoint/choose/target.h"

namespace quantd {

// What holds for a layer whatever the target.
struct Given {
  Reason reason = Reason::kNone;
  // The scheme that the source has it in, if all of it could stay so.
  std::optional<Scheme> stored;
  // What the request's settings ask for it. Absent if none matches.
  std::optional<Wish> wish;
};

// Why a module of this kind is kept.
Reason ReasonFor(Kind kind);

struct Draft {
  Target target;
  std::vector<Layer> layers;
  // For each layer, why it is not cast. One that has a scheme all the same stays as it was stored.
  std::vector<Reason> reasons;
  Declared declared;
  // Files that the dialect adds.
  std::map<std::string, Config> files;
  // What the config must give.
  DType dtype = DType::kBf16;

  // Of the layers that have a scheme, unquantized.
  int64_t QuantizedBytes() const;
};

class Drafter {
 public:
  // The layers' schemes are ignored.
  Drafter(const Model& model, const Architecture& architecture, std::vector<Layer> layers,
          std::vector<Given> given);

  const std::vector<View>& views() const { return views_; }
  const std::string& fused_set(size_t layer) const { return sets_[layer]; }

  // Refuses settings that would split a fused set.
  absl::Status CheckSettings(const Target& target) const;
  // Layers that are kept for the reasons in `leave` stay in the format that they are stored in.
  Draft For(const Target& target, const Audience& audience,
            std::span<const Reason> leave = {}) const;
  // The same, but for these layers and their fused partners.
  Draft Keeping(Draft draft, std::span<const size_t> layers) const;
  std::vector<Fault> Judge(const Draft& draft, Loader loader, int64_t ranks) const;

 private:
  Wish WishFor(size_t layer, const Target& target) const;
  std::optional<Scheme> SchemeFor(size_t layer, const Target& target) const;
  Reason ReasonAgainst(size_t layer, const Dialect& dialect, Format format) const;
  void Leave(Draft& draft, std::span<const Reason> leave) const;
  void Settle(Draft& draft) const;

  const Model& model_;
  const Architecture& architecture_;
  const std::vector<Layer> layers_;
  std::vector<Given> given_;
  const std::vector<View> views_;
  const std::vector<std::string> sets_;
};

}  // namespace quantd
