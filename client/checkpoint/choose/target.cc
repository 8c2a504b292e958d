#include "client/checkpoint/choose/target.h"

#include <algorithm>
#include <array>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "base/status_macros.h"
#include "kernels/names.h"
#include "proto/job_spec.h"
#include "re2/re2.h"

namespace quantd {
namespace {

constexpr std::string_view kKeep = "keep";

// For a scheme under its name in llm-compressor, ModelOpt or an engine.
std::string Hint(std::string_view text) {
  static const std::map<std::string_view, std::string_view> ours = {
      {"w4a16", "int4"},
      {"w4a16-g128", "int4"},
      {"w4a16-g32", "int4-32"},
      {"w4a16-asym", "int4"},
      {"awq", "int4"},
      {"gptq", "int4"},
      {"int4-awq", "int4"},
      {"fp8-dynamic", "fp8-row"},
      {"fp8-pc-pt", "fp8-row"},
      {"w8a8", "fp8-row"},
      {"w8a16", "int8"},
      {"fp8-static", "fp8-tensor"},
      {"fp8-pb-wo", "fp8-block"},
      {"nvfp4a16", "nvfp4"},
      {"w4a16-nvfp4", "nvfp4"},
      {"fp4", "nvfp4"},
      {"w4a4", "nvfp4-w4a4"},
      {"mxfp4a16", "mxfp4"},
      {"mxfp8a16", "mxfp8"},
  };
  const std::string plain = absl::StrReplaceAll(absl::AsciiStrToLower(text), {{"_", "-"}});
  if (plain == "fp8")
    return ". For the usual FP8, give --format fp8-row; for DeepSeek's, --format fp8-block "
           "--dialect fp8";
  if (plain == "nvfp4")
    return ". With FP4 activations, as other tools mean it, give nvfp4-w4a4; without, nvfp4";
  if (plain == "nvfp4-mixed" || plain == "nvfp4-experts")
    return ". For that, give --recipe " + plain;
  if (ours.contains(plain)) return absl::StrCat(". The nearest to that is ", ours.at(plain));
  return FindFormat(plain) || plain == Scheme::kW4a4Name ? ". The name for that is " + plain : "";
}

absl::StatusOr<Setting> ParseSetting(std::string_view selector, std::string_view text,
                                     const Dialect& dialect) {
  if (text == kKeep) return Setting{std::string(selector)};
  std::string name(text.substr(0, text.find(':')));
  const std::string_view rule = text.substr(name.size());
  const bool w4a4 = name == Scheme::kW4a4Name;
  if (w4a4) name = NvFp4::kName;
  if (!ParseFormat(name).ok()) {
    return Invalid("unknown format \"", text, "\"; a checkpoint can be ", SchemeList(), Hint(text));
  }
  QD_ASSIGN_OR_RETURN(Format format, ParseFormat(absl::StrCat(name, rule)));
  if (rule.empty()) format = FindFormat(name + ":search").value_or(format);
  if (format.rule == Rule::kTraining)
    return Invalid(NameOf(format), " is for the casts of training; for a checkpoint use nvfp4");
  QD_ASSIGN_OR_RETURN(const Storage storage, dialect.store(format));
  if (storage.read_only) {
    return Invalid("quantd writes the ", dialect.name, " dialect only for ",
                   &dialect == &kModelOpt ? "nvfp4, and FP8 beside it" : "fp8-block", "; for ",
                   name, " use compressed-tensors");
  }
  return Setting{std::string(selector),
                 Scheme{format, w4a4 ? Inputs::kStatic : storage.usual_inputs}};
}

absl::Status AddRecipe(Target& target) {
  const std::string& name = target.spec.recipe();
  if (name != "nvfp4-mixed" && name != "nvfp4-experts")
    return Invalid("unknown recipe \"", name, "\"; the recipes are nvfp4-mixed and nvfp4-experts");
  target.usual.any_fp8 = name == "nvfp4-mixed";
  for (const Role role : {Role::kMlp, Role::kExperts}) {
    if (role == Role::kMlp && !target.usual.any_fp8) continue;
    QD_ASSIGN_OR_RETURN(target.settings.emplace_back(),
                        ParseSetting(NameOf(role), Scheme::kW4a4Name, *target.dialect));
  }
  target.of_recipe = target.settings.size();
  return absl::OkStatus();
}

absl::Status AddSize(Target& target) {
  const std::string& text = target.spec.size();
  if (target.dialect != &kCompressedTensors)
    return Invalid("--size writes only the compressed-tensors dialect");
  target.usual.by_size = true;
  SizeLimit& size = target.size.emplace();
  if (RE2::FullMatch(text, R"((?i)\s*(\d{1,4}(?:\.\d+)?)\s*(?:bits?|bpw)\s*)", &size.bits) &&
      size.bits > 0)
    return absl::OkStatus();
  size.bytes = ParseSize("--size", text).value_or(0);
  // No file is so small, so that is a number of bits or of gigabytes.
  constexpr int64_t kLeastBytes = 100;
  if (size.bytes >= kLeastBytes) return absl::OkStatus();
  return Invalid("--size takes bytes or bits for each weight, as 130MB, 7.5GiB or 4.5bits, not \"",
                 text, "\"");
}

}  // namespace

std::string SchemeList() {
  return "nvfp4, nvfp4-w4a4, mxfp4, mxfp8, fp8-row, fp8-block, fp8-tensor, or any of int3, int4, "
         "int5, int6 and int8, alone or with -64 or -32";
}

std::string Setting::SchemeText() const {
  if (by_size) return "by size";
  if (!scheme) return any_fp8 ? "fp8" : std::string(kKeep);
  const Rule rule = scheme->format.rule;
  return absl::StrCat(scheme->name(), rule == Rule::kNone ? "" : ":", NameOf(rule));
}

absl::StatusOr<Target> Target::Parse(const v1::QuantizeSpec& spec) {
  Target target{spec, &kCompressedTensors};
  if (std::ranges::count(std::array{spec.has_format(), spec.has_recipe(), spec.has_size()}, true) !=
      1)
    return Invalid("give either --format, --recipe or --size; see --help");
  if (spec.has_dialect()) {
    QD_ASSIGN_OR_RETURN(target.dialect, FindDialect(spec.dialect()));
  }
  if (spec.has_format()) {
    QD_ASSIGN_OR_RETURN(target.usual, ParseSetting("", spec.format(), *target.dialect));
  } else {
    QD_RETURN_IF_ERROR((spec.has_size() ? AddSize : AddRecipe)(target));
  }
  for (const std::string_view text : spec.settings()) {
    const size_t equals = text.rfind('=');
    if (equals == std::string::npos || equals == 0)
      return Invalid("--set takes SELECTOR=SCHEME, as attention=fp8-row, not \"", text, "\"");
    QD_ASSIGN_OR_RETURN(
        target.settings.emplace_back(),
        About(absl::StrCat("--set ", text),
              ParseSetting(text.substr(0, equals), text.substr(equals + 1), *target.dialect)));
  }
  QD_ASSIGN_OR_RETURN(target.audience, Audience::Of(spec));
  if (target.dialect == &kModelOpt && !target.Leading().is<NvFp4>())
    return Invalid("quantd writes the modelopt dialect only for nvfp4, and FP8 beside it; for ",
                   target.Leading()->name, " use compressed-tensors");
  if (spec.has_kv_cache() && !target.kv_cache() && spec.kv_cache() != "none")
    return Invalid("--kv-cache takes fp8 or none, not \"", spec.kv_cache(), "\"");
  if (target.kv_cache() && target.dialect->kv_scales[0].empty())
    return Invalid("--kv-cache needs the compressed-tensors or the modelopt dialect");
  return target;
}

absl::StatusOr<Target> Target::Parse(v1::QuantizeSpec spec, const Dialect& dialect) {
  spec.set_dialect(dialect.name);
  if (&dialect == &kCompressedTensors) spec.clear_dialect();
  return Parse(spec);
}

absl::StatusOr<Target> Target::CarryingKvScales() const {
  Target target = *this;
  target.source_has_kv_scales = true;
  if (!target.kv_cache() || !dialect->kv_scales[0].empty()) return target;
  return Invalid("the source has KV scales, which the ", dialect->name,
                 " dialect cannot hold; to drop them, give --kv-cache none");
}

absl::StatusOr<Target> Target::With(const v1::QuantizeSpec& other, const Dialect& in) const {
  QD_ASSIGN_OR_RETURN(Target target, Parse(other, in));
  return source_has_kv_scales ? target.CarryingKvScales() : target;
}

Target Target::WithoutKvScales() const {
  Target target = *this;
  target.spec.clear_kv_cache();
  if (source_has_kv_scales) target.spec.set_kv_cache("none");
  return target;
}

Target Target::Again() const {
  Target target = *this;
  if (!spec.dry_run()) target.spec.set_overwrite(true);
  return target;
}

Target Target::For(const Audience& other) const {
  Target target = *this;
  target.audience = other;
  other.WriteTo(target.spec);
  return target;
}

v1::QuantizeSpec Target::SpecIn(std::string_view format) const {
  v1::QuantizeSpec plain = spec;
  plain.clear_recipe(), plain.clear_settings(), plain.clear_dialect();
  plain.set_format(format);
  for (const Setting& setting : std::span(settings).subspan(of_recipe)) {
    // Another setting matters only as an exception to an earlier `keep`.
    if (!setting.scheme || plain.settings_size() > 0)
      plain.add_settings(absl::StrCat(setting.selector, "=", setting.scheme ? format : kKeep));
  }
  return plain;
}

std::vector<Target> Target::InEachFormat() const {
  std::vector<Target> targets;
  for (const char* format : {"fp8-row", "nvfp4", "fp8-block", "mxfp4", "fp8-tensor", "mxfp8",
                             "nvfp4-w4a4", "int4-32", "int4"}) {
    for (const Dialect* other : {&kCompressedTensors, &kDeepSeekFp8, &kModelOpt, &kGptOss}) {
      absl::StatusOr<Target> target = With(SpecIn(format), *other);
      if (!target.ok()) continue;
      // Each setting stays at its index.
      target->of_recipe = settings.size() - target->settings.size();
      target->settings.insert(target->settings.begin(), target->of_recipe, target->usual);
      targets.push_back(*std::move(target));
    }
  }
  return targets;
}

Format Target::Leading() const {
  std::optional<Scheme> leading = usual.scheme;
  for (const Setting& setting : settings) {
    const std::optional<Scheme>& scheme = setting.scheme;
    if (scheme && (!leading || scheme->format.is<NvFp4>())) leading = scheme;
  }
  return leading ? leading->format : FormatOf<NvFp4>();
}

absl::Status CheckOneScheme(std::string_view one, const Setting& its, std::string_view other,
                            const Setting& others) {
  if (its.scheme == others.scheme && its.any_fp8 == others.any_fp8 &&
      its.by_size == others.by_size && (!its.scheme || its.scheme->format == others.scheme->format))
    return absl::OkStatus();
  return Invalid("the settings give ", one, " ", its.SchemeText(), " and ", other, " ",
                 others.SchemeText(), ", but engines run them as one; give them one scheme");
}

}  // namespace quantd
