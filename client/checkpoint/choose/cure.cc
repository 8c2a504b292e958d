#include "client/checkpoint/choose/cure.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace quantd {
namespace {

int64_t BytesIn(const Draft& draft, Format format) {
  int64_t bytes = 0;
  for (const Layer& layer : draft.layers)
    bytes += layer.scheme && layer.scheme->format == format ? layer.bytes : 0;
  return bytes;
}

bool Blames(std::span<const Fault> faults, size_t layer) {
  return std::ranges::any_of(
      faults, [&](const Fault& fault) { return std::ranges::count(fault.cure, layer) > 0; });
}

}  // namespace

std::optional<Draft> Cure::operator()(Draft draft, std::vector<std::string>& adaptations) const {
  // Each round changes another layer, or ends.
  while (draft.QuantizedBytes() >= least) {
    std::optional<std::pair<Loader, Fault>> next;
    bool loads = true;
    for (const Loader loader : audience.loaders) {
      for (Fault& fault : chooser.Judge(draft, loader, audience)) {
        loads &= allows_untested && fault.effect == Effect::kUntested;
        if (!next && !fault.cure.empty()) next.emplace(loader, std::move(fault));
      }
    }
    if (loads)
      return chooser.CheckSettingsApply(draft).ok() ? std::optional(std::move(draft))
                                                    : std::nullopt;
    if (!next) break;
    const auto& [loader, fault] = *next;
    const int64_t before = draft.QuantizedBytes();
    std::string_view change = "is kept";
    int64_t changed = 0;
    if (std::optional<Draft> by_row = chooser.ByRow(draft, fault.cure);
        by_row && !Blames(chooser.Judge(*by_row, loader, audience), fault.cure[0])) {
      change = "gets fp8-row";
      changed = BytesIn(*by_row, FormatOf<Fp8Row>()) - BytesIn(draft, FormatOf<Fp8Row>());
      draft = *std::move(by_row);
    } else {
      draft = chooser.Without(std::move(draft), fault.cure);
      changed = before - draft.QuantizedBytes();
    }
    if (changed == 0) break;
    adaptations.push_back(absl::StrFormat(
        "for %s%s, %.1f%% of what would be quantized %s, or else %s", NameOf(loader),
        fault.gpu ? absl::StrCat(" on ", NameOf(*fault.gpu)) : "",
        100 * static_cast<double>(changed) / static_cast<double>(before), change, fault.why));
  }
  return std::nullopt;
}

}  // namespace quantd
