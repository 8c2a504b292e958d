#include "client/checkpoint/choose/advisor.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "base/status_macros.h"
#include "client/checkpoint/dialects/name_list.h"
#include "client/checkpoint/job/spec.h"
#include "re2/re2.h"

namespace quantd {
namespace {

// The most of the quantized bytes that a cure may leave unquantized: under a promise, and unasked.
constexpr double kMostForAPromise = 0.5, kMostUnasked = 0.1;

int64_t Least(const Draft& draft, double most_kept) {
  return std::max<int64_t>(
      static_cast<int64_t>(static_cast<double>(draft.QuantizedBytes()) * (1 - most_kept)), 1);
}

// Adds the patterns that leave unquantized what `after` does and `before` does not.
void AddSkips(const Draft& before, const Draft& after, v1::QuantizeSpec& spec) {
  std::set<std::string> keys;
  for (size_t i = 0; i < after.layers.size(); ++i) {
    const Layer& layer = after.layers[i];
    if (!before.layers[i].scheme || layer.scheme) continue;
    keys.insert(layer.key);
  }
  for (const std::string& key : keys) {
    const std::string pattern = absl::StrReplaceAll(RE2::QuoteMeta(key), {{R"(\#)", R"(\d+)"}});
    spec.add_skip(absl::StrCat("re:", kAnyFirstParts, pattern, kAndUnder));
  }
}

}  // namespace

std::optional<Draft> Advisor::Cure(Draft draft, const Audience& audience, int64_t least,
                                   std::vector<std::string>& adaptations) const {
  // Each round leaves another layer unquantized, or ends.
  while (draft.QuantizedBytes() >= least) {
    std::optional<std::pair<Loader, Fault>> next;
    bool loads = true;
    for (const Loader loader : audience.loaders) {
      for (Fault& fault : chooser_.Judge(draft, loader, audience.ranks)) {
        loads = false;
        if (!next && !fault.cure.empty()) next.emplace(loader, std::move(fault));
      }
    }
    if (loads) return draft;
    if (!next) break;
    const auto& [loader, fault] = *next;
    const int64_t before = draft.QuantizedBytes();
    draft = chooser_.Without(std::move(draft), fault.cure);
    const int64_t kept = before - draft.QuantizedBytes();
    if (kept == 0) break;
    adaptations.push_back(absl::StrFormat(
        "for %s, %.1f%% of what would be quantized is kept, or else %s", NameOf(loader),
        100 * static_cast<double>(kept) / static_cast<double>(before), fault.why));
  }
  return std::nullopt;
}

bool Advisor::NoWorse(const Draft& draft, const Draft& other) const {
  const Audience& audience = target_.audience;
  return std::ranges::none_of(kLoaders, [&](Loader loader) {
    const auto effect = [&](const Draft& one) {
      return std::min(Verdict::Of(loader, chooser_.Judge(one, loader, audience.ranks)).effect,
                      Effect::kRaises);
    };
    return (audience.loaders.empty() || std::ranges::count(audience.loaders, loader) > 0) &&
           effect(draft) > effect(other);
  });
}

absl::StatusOr<Draft> Advisor::Adapt(Draft draft, std::vector<std::string>& adaptations) const {
  const Audience& audience = target_.audience;
  if (audience.loaders.empty()) {
    const int64_t least = Least(draft, kMostUnasked);
    for (const Loader loader : kLoaders) {
      std::vector<std::string> lines;
      std::optional<Draft> cured = Cure(draft, {{loader}, audience.ranks}, least, lines);
      if (!cured || lines.empty() || !NoWorse(*cured, draft)) continue;
      draft = *std::move(cured);
      adaptations.insert(adaptations.end(), lines.begin(), lines.end());
    }
    return draft;
  }
  if (auto cured = Cure(draft, audience, Least(draft, kMostForAPromise), adaptations))
    return *std::move(cured);
  Faults faults;
  for (const Loader loader : audience.loaders) {
    const Verdict verdict = Verdict::Of(loader, chooser_.Judge(draft, loader, audience.ranks));
    if (verdict.effect != Effect::kLoads) faults.Add(Invalid(verdict.AsText()));
  }
  faults.Add(Invalid(Instead(audience.loaders)));
  return faults.status();
}

std::vector<Verdict> Advisor::Verdicts(const Draft& draft) const {
  std::vector<Verdict> verdicts;
  for (const Loader loader : kLoaders) {
    Verdict& verdict = verdicts.emplace_back(
        Verdict::Of(loader, chooser_.Judge(draft, loader, target_.audience.ranks)));
    if (verdict.fails()) verdict.instead = Instead({loader});
  }
  return verdicts;
}

std::optional<std::string> Advisor::Nearest(const Audience& audience) const {
  const Target asked = target_.For(audience);
  std::vector<Target> targets = asked.InEachFormat();
  const Format wanted = asked.Leading();
  std::ranges::stable_sort(targets, {}, [&](const Target& target) {
    const Format format = target.Leading();
    return std::tuple(format.index != wanted.index, format->element_bits != wanted->element_bits,
                      target.dialect != asked.dialect);
  });
  // Before any other format, the same in another dialect, and then with no KV scales.
  std::vector<Target> nearer;
  for (const bool kv_cache : {true, false}) {
    for (const Dialect* dialect : {asked.dialect, &kCompressedTensors, &kModelOpt}) {
      v1::QuantizeSpec spec = asked.spec;
      if (!kv_cache) spec.clear_kv_cache();
      if (absl::StatusOr<Target> target = Target::Parse(spec, *dialect); target.ok())
        nearer.push_back(*std::move(target));
    }
  }
  targets.insert(targets.begin(), nearer.begin(), nearer.end());
  std::set<std::string> tried;
  std::vector<std::string> ignored;
  std::optional<std::string> with_skips;
  for (Target& target : targets) {
    if (!tried.insert(CommandOf(target.spec)).second) continue;
    const Draft draft = chooser_.Choose(target);
    const std::optional<Draft> cured = Cure(draft, audience, 1, ignored);
    if (!cured) continue;
    if (cured->QuantizedBytes() >= Least(draft, kMostForAPromise)) return CommandOf(target.spec);
    AddSkips(draft, *cured, target.spec);
    if (!with_skips) with_skips = CommandOf(target.spec);
  }
  return with_skips;
}

std::string Advisor::Instead(const std::vector<Loader>& loaders) const {
  Audience tested{{}, target_.audience.ranks};
  std::ranges::copy_if(loaders, std::back_inserter(tested.loaders), [&](Loader loader) {
    return chooser_.views()[static_cast<size_t>(loader)].untested.empty();
  });
  for (Audience audience = tested; audience.ranks > 0 && !tested.loaders.empty();) {
    if (const std::optional<std::string> command = Nearest(audience)) {
      return absl::StrCat(tested.loaders == loaders ? "" : "for the others alone, ",
                          "the nearest that works is: ", *command);
    }
    audience.ranks =
        audience.ranks % 2 == 0 ? audience.ranks / 2 : std::min<int64_t>(audience.ranks - 1, 1);
  }
  if (target_.audience.loaders.empty()) return "no other format is known to load in it";
  return "no format is known to load; to write it with no promise: " +
         CommandOf(target_.For({}).spec);
}

}  // namespace quantd
