#include "client/checkpoint/choose/advisor.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_replace.h"
#include "base/status_macros.h"
#include "client/checkpoint/choose/cure.h"
#include "client/checkpoint/dialects/name_list.h"
#include "proto/job_spec.h"
#include "re2/re2.h"

namespace quantd {
namespace {

// The most of the quantized bytes that a cure may leave unquantized: under a promise or against
// wrong weights, and unasked.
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

bool Advisor::NoWorse(const Draft& draft, const Draft& other) const {
  const Audience& audience = target_.audience;
  return std::ranges::none_of(kLoaders, [&](Loader loader) {
    const auto effect = [&](const Draft& one) {
      const std::vector<Fault> faults = chooser_.Judge(one, loader, audience);
      return faults.empty() ? Effect::kLoads : faults[0].effect;
    };
    return (audience.loaders.empty() || std::ranges::count(audience.loaders, loader) > 0) &&
           effect(draft) > effect(other);
  });
}

absl::StatusOr<Draft> Advisor::Adapt(Draft draft, std::vector<std::string>& adaptations) const {
  const Audience& audience = target_.audience;
  // A size leaves no room for a cure, and its schemes were chosen to suit.
  if (audience.loaders.empty()) {
    if (!target_.size) draft = AdaptUnasked(std::move(draft), adaptations);
    if (!audience.unguarded) QD_RETURN_IF_ERROR(RefuseSilentFaults(draft));
    return draft;
  }
  if (auto cured = Cure{chooser_, audience, Least(draft, target_.size ? 0 : kMostForAPromise)}(
          draft, adaptations))
    return *std::move(cured);
  return RefusePromise(draft);
}

Draft Advisor::AdaptUnasked(Draft draft, std::vector<std::string>& adaptations) const {
  const int64_t usually = Least(draft, kMostUnasked), if_silent = Least(draft, kMostForAPromise);
  for (const Loader loader : kLoaders) {
    const Audience one = target_.audience.With({loader});
    const bool must = !target_.audience.unguarded && IsSilent(chooser_.Judge(draft, loader, one));
    std::vector<std::string> lines;
    std::optional<Draft> cured =
        Cure{chooser_, one, must ? if_silent : usually, /*allows_untested=*/must}(draft, lines);
    if (!cured || lines.empty() || !NoWorse(*cured, draft)) continue;
    draft = *std::move(cured);
    adaptations.insert(adaptations.end(), lines.begin(), lines.end());
  }
  return draft;
}

bool Advisor::Suits(const Audience& audience) const {
  const Draft draft = chooser_.Choose(target_.For(audience));
  std::vector<std::string> ignored;
  return Cure{chooser_, audience, Least(draft, kMostForAPromise)}(draft, ignored).has_value();
}

absl::Status Advisor::RefuseSilentFaults(const Draft& draft) const {
  Faults faults;
  Audience others = target_.audience.With({});
  std::vector<Loader> rest;
  for (const Loader loader : kLoaders) {
    Verdict verdict = chooser_.VerdictOf(draft, loader, others);
    if (!verdict.silent) {
      rest.push_back(loader);
      continue;
    }
    verdict.instead = Instead({loader});
    faults.Add(Invalid(verdict.AsText()));
  }
  if (faults.status().ok()) return absl::OkStatus();
  for (const Loader loader : rest) {
    others.loaders.push_back(loader);
    if (!Suits(others)) others.loaders.pop_back();
  }
  others.unguarded = others.loaders.empty();
  faults.Add(Invalid("that would give wrong answers with no error, so say whom the output is for; ",
                     others.unguarded ? "to write it for no loader: " : "this works: ",
                     CommandOf(target_.For(others).spec)));
  return faults.status();
}

absl::Status Advisor::RefusePromise(const Draft& draft) const {
  const Audience& audience = target_.audience;
  Faults faults;
  for (const Loader loader : audience.loaders) {
    const Verdict verdict = chooser_.VerdictOf(draft, loader, audience);
    if (verdict.effect != Effect::kLoads) faults.Add(Invalid(verdict.AsText()));
  }
  // The newest first.
  for (const Generation gpu :
       {Generation::kBlackwell, Generation::kRtxBlackwell, Generation::kAda, Generation::kAmpere}) {
    Audience there = audience;
    there.cards = {std::string(CardOf(gpu))}, there.gpus = {gpu};
    if (!audience.gpus.empty() || !Suits(there)) continue;
    faults.Add(Invalid("on ", NameOf(gpu), ", this works: ", CommandOf(target_.For(there).spec)));
    break;
  }
  faults.Add(Invalid(Instead(audience.loaders)));
  return faults.status();
}

std::vector<Verdict> Advisor::Verdicts(const Draft& draft) const {
  std::vector<Verdict> verdicts;
  for (const Loader loader : kLoaders) {
    Verdict& verdict = verdicts.emplace_back(chooser_.VerdictOf(draft, loader, target_.audience));
    if (verdict.fails()) verdict.instead = Instead({loader});
  }
  return verdicts;
}

std::optional<std::string> Advisor::Nearest(const Audience& audience) const {
  const Target asked = target_.For(audience);
  const Target bare = asked.WithoutKvScales();
  std::vector<Target> targets = asked.InEachFormat();
  if (asked.kv_cache()) std::ranges::move(bare.InEachFormat(), std::back_inserter(targets));
  const Format wanted = asked.Leading();
  std::ranges::stable_sort(targets, {}, [&](const Target& target) {
    const Format format = target.Leading();
    return std::tuple(format.index != wanted.index, format->element_bits != wanted->element_bits,
                      target.kv_cache() != asked.kv_cache(), target.dialect != asked.dialect);
  });
  // Before any other format, the same in another dialect, and then with no KV scales.
  std::vector<Target> nearer;
  for (const Target* same : {&asked, &bare}) {
    for (const Dialect* dialect : {asked.dialect, &kCompressedTensors, &kModelOpt}) {
      if (absl::StatusOr<Target> target = asked.With(same->spec, *dialect); target.ok())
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
    const std::optional<Draft> cured = Cure{chooser_, audience}(draft, ignored);
    if (!cured) continue;
    if (cured->QuantizedBytes() >= Least(draft, kMostForAPromise)) return CommandOf(target.spec);
    AddSkips(draft, *cured, target.spec);
    if (!with_skips) with_skips = CommandOf(target.spec);
  }
  return with_skips;
}

std::string Advisor::Instead(const std::vector<Loader>& loaders) const {
  if (target_.size) return "--size chooses only what a loader takes if --for names it";
  Audience tested = target_.audience.With({});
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
  Audience nobody = target_.audience.With({});
  std::vector<std::string> ignored;
  const Target plain = target_.For(nobody);
  const Draft draft = Advisor(chooser_, plain).AdaptUnasked(chooser_.Choose(plain), ignored);
  nobody.unguarded = std::ranges::any_of(
      kLoaders, [&](Loader loader) { return IsSilent(chooser_.Judge(draft, loader, nobody)); });
  return "no format is known to load; to write it with no promise: " +
         CommandOf(target_.For(nobody).spec);
}

}  // namespace quantd
