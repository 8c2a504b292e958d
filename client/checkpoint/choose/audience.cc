#include "client/checkpoint/choose/audience.h"

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

constexpr std::string_view kNobody = "none";

}  // namespace

absl::StatusOr<Audience> Audience::Parse(const std::vector<std::string>& loaders,
                                         std::vector<std::string> cards, int64_t ranks) {
  Audience audience{.unguarded = loaders.size() == 1 && absl::EqualsIgnoreCase(loaders[0], kNobody),
                    .ranks = ranks,
                    .cards = std::move(cards)};
  if (!audience.unguarded) {
    QD_ASSIGN_OR_RETURN(audience.loaders, ParseLoaders(loaders));
  }
  QD_ASSIGN_OR_RETURN(audience.gpus, ParseGpus(audience.cards));
  return audience;
}

void Audience::WriteTo(v1::QuantizeSpec& spec) const {
  spec.clear_loaders();
  if (unguarded) spec.add_loaders(kNobody);
  if (!loaders.empty()) {
    spec.add_loaders(absl::StrJoin(loaders, ",",
                                   [](std::string* out, Loader one) { out->append(NameOf(one)); }));
  }
  spec.clear_tp();
  if (ranks > 1) spec.set_tp(ranks);
  spec.mutable_gpus()->Assign(cards.begin(), cards.end());
}

Audience Audience::With(std::vector<Loader> others) const {
  return {std::move(others), /*unguarded=*/false, ranks, cards, gpus};
}

}  // namespace quantd
