#include "client/checkpoint/quantize/card.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "base/version.h"
#include "client/checkpoint/quantize/card_metadata.h"
#include "proto/job_spec.h"
#include "re2/re2.h"

namespace quantd {
namespace {

constexpr int64_t kMaxCardBytes = 64 << 20;

// Markdown shows both of these as the very text.
std::string Code(std::string_view text) {
  std::string fence = "`";
  while (text.find(fence) != std::string_view::npos) fence += '`';
  const char* space = fence.size() > 1 ? " " : "";
  return absl::StrCat(fence, space, Printable(text), space, fence);
}

std::string Escaped(std::string_view text) {
  std::string escaped = Printable(text);
  RE2::GlobalReplace(&escaped, "&", "&amp;");
  RE2::GlobalReplace(&escaped, "<", "&lt;");
  RE2::GlobalReplace(&escaped, R"([\\`*_\[\]~$])", R"(\\\0)");
  return escaped;
}

// A card is published, so it has the flags that shape the weights, and no path.
std::string PublicFlags(const v1::QuantizeSpec& spec) {
  v1::QuantizeSpec shown;
  if (spec.has_format()) shown.set_format(spec.format());
  if (spec.has_recipe()) shown.set_recipe(spec.recipe());
  if (spec.has_size()) shown.set_size(spec.size());
  if (spec.has_dialect()) shown.set_dialect(spec.dialect());
  *shown.mutable_settings() = spec.settings();
  if (spec.has_kv_cache()) shown.set_kv_cache(spec.kv_cache());
  *shown.mutable_skip() = spec.skip();
  if (spec.has_min_sqnr()) shown.set_min_sqnr(spec.min_sqnr());
  *shown.mutable_loaders() = spec.loaders();
  if (spec.has_tp()) shown.set_tp(spec.tp());
  *shown.mutable_gpus() = spec.gpus();
  return FlagsOf(shown);
}

// A verdict's `instead` has paths, and is left out.
std::string WhereItLoads(const Plan& plan) {
  std::string text = "> **Where it loads**\n>\n";
  for (Verdict verdict : plan.verdicts) {
    verdict.instead.clear();
    absl::StrAppend(&text, "> - ", verdict.silent ? "**WRONG ANSWERS, with no error, in** " : "",
                    Escaped(verdict.AsText()), ".\n");
    for (const std::string& detail : verdict.Details())
      absl::StrAppend(&text, ">     - ", Escaped(detail), ".\n");
  }
  return text;
}

std::string Origin(const Model& source) {
  if (!source.hub) return "";
  return absl::StrCat(" from [", Escaped(source.hub->id), "](https://huggingface.co/",
                      source.hub->id, ") at commit ", Code(source.hub->commit));
}

std::string Calibration(const Draft& draft, const Statistics* statistics, const Plan& plan) {
  const bool stores_ranges =
      draft.target.kv_cache() || std::ranges::any_of(draft.layers, [](const Layer& layer) {
        return layer.scheme && layer.scheme->inputs == Inputs::kStatic;
      });
  const bool shapes_weights = std::ranges::any_of(plan.steps, [](const Step& step) {
    return step.Calibrated() && step.cast()->kernel.format->calibrates();
  });
  if (statistics == nullptr || (!stores_ranges && !shapes_weights)) {
    return stores_ranges ? "no calibration: its scales of activations are the source's, or are "
                           "estimated from the weights"
                         : "no calibration";
  }
  return "calibration on " + DescribeOrigin(statistics->Origin(), Code);
}

// Empty unless --size chose the schemes.
std::string Choice(const Draft& draft, const Plan& plan) {
  const std::shared_ptr<const Chosen>& chosen = draft.target.chosen;
  if (!chosen || !chosen->forecast_kl) return "";
  std::map<Role, std::vector<std::string>> schemes;
  for (const auto& [key, share] : plan.roles) {
    const std::string count = share.tensors == 1 ? "" : absl::StrCat(share.tensors, " in ");
    if (key.second != "keep") schemes[key.first].push_back(count + Code(key.second));
  }
  const auto of_role = [](std::string* out, const auto& role) {
    absl::StrAppend(out, NameOf(role.first), ": ", absl::StrJoin(role.second, ", "));
  };
  return absl::StrFormat(
      " Each matrix has the scheme that leaves the least error in that size, for a forecast KL "
      "divergence of %.3g on the calibration's text%s (%s).",
      *chosen->forecast_kl, chosen->Caveat(), absl::StrJoin(schemes, "; ", of_role));
}

// `made` is a sentence or two on how the output was made.
absl::StatusOr<std::string> Card(const Model& source, const Plan& plan, std::string_view made,
                                 std::vector<std::string> tags) {
  std::string card;
  if (source.side_files.contains(kCardName)) {
    QD_ASSIGN_OR_RETURN(const File file, source.directory->Open(kCardName));
    QD_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(file, kMaxCardBytes));
    card = DecodeText(bytes);
  } else if (!source.hub && std::ranges::none_of(plan.verdicts, &Verdict::silent)) {
    return "";
  }
  static const RE2 fenced(R"((?s)\s*---[ \t]*\r?\n(.*?\n)??---[ \t]*(?:\r?\n|$))", RE2::Latin1);
  // That of any release, which spoke of the source.
  static const RE2 earlier_note(
      R"(\s*(?:> \*\*Where it loads\*\*\r?\n(?:>.*\n)*?)?> (?:Deq|Q)uantized.* by quantd .*(?:\n|$)\s*)",
      RE2::Latin1);
  std::string_view body = card;
  std::string head;
  RE2::Consume(&body, fenced, &head);
  const CardFacts facts{std::move(tags), !plan.verdicts.back().fails()};
  QD_ASSIGN_OR_RETURN(std::string metadata, CardMetadata(head, source, facts));
  if (metadata.empty()) metadata = CardMetadata("", source, facts).value(), body = card;
  RE2::Consume(&body, earlier_note);
  return absl::StrCat("---\n", metadata, "\n---\n\n", WhereItLoads(plan), ">\n> ", made,
                      kCardNoteEnd, body);
}

}  // namespace

absl::StatusOr<std::string> QuantizedCard(const Model& source, const Draft& draft,
                                          const Statistics* statistics, const Plan& plan) {
  std::map<std::string, int64_t> bytes;
  for (const auto& [key, share] : plan.roles) bytes[key.second] += share.output_bytes;
  std::vector<std::string> tags = {std::string(draft.target.dialect->name)}, parts;
  for (const auto& [scheme, size] : bytes) {
    const bool kept = scheme == "keep";
    if (!kept && scheme != tags[0]) tags.push_back(scheme);
    parts.push_back(absl::StrCat(FormatBytes(static_cast<double>(size)),
                                 kept ? " unquantized" : " in " + Code(scheme)));
  }
  const std::string made = absl::StrFormat(
      "Quantized%s by quantd %s, with %s and %s.%s It holds %s%s.%s", Origin(source), kVersion,
      Code(PublicFlags(draft.target.spec)), Calibration(draft, statistics, plan),
      DeclaresQuantization(source) ? " Its source was quantized already, and that noise stays."
                                   : "",
      absl::StrJoin(parts, ", "), draft.target.kv_cache() ? ", and scales for an FP8 KV cache" : "",
      Choice(draft, plan));
  return Card(source, plan, made, std::move(tags));
}

absl::StatusOr<std::string> DequantizedCard(const Model& source, const Plan& plan) {
  return Card(
      source, plan,
      absl::StrCat("Dequantized", Origin(source), " by quantd ", kVersion,
                   ". Its weights have a wide type again, but keep the noise of the narrow one."),
      {});
}

}  // namespace quantd
