#include "client/checkpoint/choose/target.h"

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/status_macros.h"
#include "kernels/names.h"
#include "re2/re2.h"

namespace quantd {
namespace {

constexpr std::string_view kKeep = "keep";

absl::StatusOr<Wish> ParseWish(std::string_view text, const Dialect& dialect) {
  if (text == kKeep) return Wish{};
  std::string name(text.substr(0, text.find(':')));
  const std::string_view rule = text.substr(name.size());
  const bool w4a4 = name == Scheme::kW4a4Name;
  if (w4a4) name = NvFp4::kName;
  if (!ParseFormat(name).ok()) {
    return Invalid(
        "unknown format \"", text,
        "\"; a checkpoint can be nvfp4, nvfp4-w4a4, int4, int4-32, mxfp4, mxfp8, fp8-row, "
        "fp8-block or fp8-tensor",
        text == "fp8" ? ". For the usual FP8, give --format fp8-row; for DeepSeek's, "
                        "--format fp8-block --dialect fp8"
                      : "");
  }
  QD_ASSIGN_OR_RETURN(Format format, ParseFormat(absl::StrCat(name, rule)));
  if (rule.empty()) format = FindFormat(name + ":search").value_or(format);
  QD_ASSIGN_OR_RETURN(const Storage storage, dialect.store(format));
  if (storage.read_only) {
    return Invalid("quantd writes the ", dialect.name, " dialect only for ",
                   &dialect == &kModelOpt ? "nvfp4, and FP8 beside it" : "fp8-block", "; for ",
                   name, " use compressed-tensors");
  }
  return Wish{Scheme{format, w4a4 ? Inputs::kStatic : storage.usual_inputs}};
}

absl::Status AddRecipe(Target& target) {
  const std::string& name = target.flags.recipe;
  if (name != "nvfp4-mixed" && name != "nvfp4-experts")
    return Invalid("unknown recipe \"", name, "\"; the recipes are nvfp4-mixed and nvfp4-experts");
  QD_ASSIGN_OR_RETURN(const Wish w4a4, ParseWish(Scheme::kW4a4Name, *target.dialect));
  target.usual.any_fp8 = name == "nvfp4-mixed";
  if (target.usual.any_fp8) target.settings.push_back({std::string(NameOf(Role::kMlp)), w4a4});
  target.settings.push_back({std::string(NameOf(Role::kExperts)), w4a4});
  target.of_recipe = target.settings.size();
  return absl::OkStatus();
}

}  // namespace

std::string Wish::Text() const {
  if (!scheme) return any_fp8 ? "fp8" : std::string(kKeep);
  const Rule rule = scheme->format.rule;
  return absl::StrCat(scheme->name(), rule == Rule::kNone ? "" : ":", NameOf(rule));
}

absl::StatusOr<Target> Target::Parse(const TargetFlags& flags) {
  Target target{flags};
  if (flags.format.empty() == flags.recipe.empty())
    return Invalid("give either --format or --recipe; see --help");
  QD_ASSIGN_OR_RETURN(target.dialect, FindDialect(flags.dialect));
  if (flags.recipe.empty()) {
    QD_ASSIGN_OR_RETURN(target.usual, ParseWish(flags.format, *target.dialect));
  } else {
    QD_RETURN_IF_ERROR(AddRecipe(target));
  }
  for (const std::string& text : flags.settings) {
    const size_t equals = text.rfind('=');
    if (equals == std::string::npos || equals == 0)
      return Invalid("--set takes SELECTOR=SCHEME, as attention=fp8-row, not \"", text, "\"");
    QD_ASSIGN_OR_RETURN(const Wish wish, About("--set " + text, ParseWish(text.substr(equals + 1),
                                                                          *target.dialect)));
    target.settings.push_back({text.substr(0, equals), wish});
  }
  if (target.dialect == &kModelOpt && !target.Leading().is<NvFp4>())
    return Invalid("quantd writes the modelopt dialect only for nvfp4, and FP8 beside it; for ",
                   target.Leading()->name, " use compressed-tensors");
  if (target.kv_cache() && flags.kv_cache != "fp8")
    return Invalid("--kv-cache takes fp8, not \"", flags.kv_cache, "\"");
  if (target.kv_cache() && target.dialect->kv_scales[0].empty())
    return Invalid("--kv-cache needs the compressed-tensors or the modelopt dialect");
  return target;
}

absl::StatusOr<Target> Target::Parse(std::string_view format, std::string_view dialect) {
  return Parse({.format = std::string(format), .dialect = std::string(dialect)});
}

std::vector<Target> Target::All() {
  std::vector<Target> targets;
  for (const char* format : {"fp8-row", "nvfp4", "fp8-block", "mxfp4", "fp8-tensor", "mxfp8",
                             "nvfp4-w4a4", "int4-32", "int4"}) {
    for (const Dialect* dialect : {&kCompressedTensors, &kDeepSeekFp8, &kModelOpt, &kGptOss}) {
      if (absl::StatusOr<Target> target = Parse(format, dialect->name); target.ok())
        targets.push_back(*std::move(target));
    }
  }
  return targets;
}

Format Target::Leading() const {
  std::optional<Scheme> leading = usual.scheme;
  for (const Setting& setting : settings) {
    const std::optional<Scheme>& scheme = setting.wish.scheme;
    if (scheme && (!leading || scheme->format.is<NvFp4>())) leading = scheme;
  }
  return leading ? leading->format : FormatOf<NvFp4>();
}

std::string Target::AsFlags() const {
  std::string text = flags.recipe.empty() ? "--format " + flags.format : "--recipe " + flags.recipe;
  if (dialect != &kCompressedTensors) absl::StrAppend(&text, " --dialect ", dialect->name);
  for (const std::string& setting : flags.settings)
    absl::StrAppend(&text, " --set ", Quoted(setting));
  return kv_cache() ? absl::StrCat(text, " --kv-cache ", flags.kv_cache) : text;
}

std::string Audience::AsFlags() const {
  return absl::StrCat(
      loaders.empty() ? "" : " --for ",
      absl::StrJoin(loaders, ",", [](std::string* out, Loader one) { out->append(NameOf(one)); }),
      ranks == 1 ? "" : absl::StrCat(" --tp ", ranks));
}

std::string Quoted(std::string_view argument) {
  if (RE2::FullMatch(argument, R"([\w@%+=:,./-]+)")) return std::string(argument);
  return absl::StrCat("'", absl::StrReplaceAll(argument, {{"'", R"('\'')"}}), "'");
}

}  // namespace quantd
