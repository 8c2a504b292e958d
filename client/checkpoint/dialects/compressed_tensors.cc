// The compressed-tensors dialect, which vLLM, SGLang and transformers read.
#include <algorithm>
#include <array>
#include <optional>

#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "client/checkpoint/dialects/dialect.h"
#include "client/checkpoint/dialects/name_list.h"
#include "kernels/names.h"

namespace quantd {
namespace {

// The dialect's words for a format.
struct Terms {
  Format format;
  std::string_view container, strategy;
  // Empty if activations stay wide, unless their scales are stored.
  std::string_view activation_strategy;
};

constexpr std::array<Terms, 6> kOfFloats = {{
    {FormatOf<Fp8Tensor>(), "float-quantized", "tensor", "token"},
    {FormatOf<Fp8Row>(), "float-quantized", "channel", "token"},
    {FormatOf<Fp8Block>(), "float-quantized", "block", "group"},
    {FormatOf<MxFp8>(), "mxfp8-quantized", "group", "group"},
    {FormatOf<MxFp4>(), "mxfp4-pack-quantized", "group", ""},
    {FormatOf<NvFp4>(), "nvfp4-pack-quantized", "tensor_group", ""},
}};

const std::vector<Terms>& AllTerms() {
  static const std::vector<Terms> all = [] {
    std::vector<Terms> terms(kOfFloats.begin(), kOfFloats.end());
    for (const Format format : DefaultFormats()) {
      if (format->integer) terms.push_back({format, "pack-quantized", "group", ""});
    }
    return terms;
  }();
  return all;
}

const Terms* TermsOf(Format format) {
  const auto found = std::ranges::find(AllTerms(), format.index,
                                       [](const Terms& one) { return one.format.index; });
  return found == AllTerms().end() ? nullptr : &*found;
}

// Loaders reject keys that they do not know, and older ones know `scale_dtype` only for MX.
Config Arguments(const Terms& terms, std::string_view strategy, bool dynamic) {
  const FormatInfo& format = terms.format.info();
  Config arguments = {{"num_bits", format.element_bits},
                      {"type", format.integer ? "int" : "float"},
                      {"symmetric", true},
                      {"dynamic", dynamic},
                      {"strategy", strategy}};
  if (strategy.ends_with("group")) arguments["group_size"] = format.region_columns;
  if (strategy == "block")
    arguments["block_structure"] = {format.region_rows, format.region_columns};
  if (!format.float_scales() && !format.has_global_scale) arguments["scale_dtype"] = "torch.uint8";
  return arguments;
}

bool Describes(const Config& weights, const Terms& terms) {
  const Config expected = Arguments(terms, terms.strategy, false);
  return std::ranges::all_of(
             std::array{"num_bits", "type", "strategy", "group_size", "block_structure"},
             [&](const char* key) {
               return !expected.contains(key) || Member(weights, key) == expected[key];
             }) &&
         Member(weights, "symmetric") != false;
}

absl::StatusOr<Storage> Store(Format format) {
  const Terms* terms = TermsOf(format);
  if (terms == nullptr) {
    return Invalid(
        "no loader reads a checkpoint in ", format->name, "; choose ",
        absl::StrJoin(AllTerms(), ", ",
                      [](std::string* out, const Terms& one) { out->append(one.format->name); }),
        ", or use `quantctl cast`");
  }
  Storage storage{.format = format, .scalar_shape = {1}};
  if (!terms->activation_strategy.empty()) storage.usual_inputs = Inputs::kDynamic;
  if (format->packed()) storage.data = ".weight_packed", storage.data_type = "U8";
  if (!format->float_scales()) storage.scale_type = format->has_global_scale ? "F8_E4M3" : "U8";
  if (format->has_global_scale) {
    storage.global_scale = ".weight_global_scale";
    storage.input_scale = ".input_global_scale";
    storage.global_scale_divides = true;
  }
  // Codes fill words with no gaps, the first lowest: the same bytes.
  if (format->integer) storage.data_type = "I32", storage.shape = ".weight_shape";
  return storage;
}

Config Entries(const Names& names) {
  Config entries = names.stored;
  std::ranges::copy(names.spelled_out, std::back_inserter(entries));
  for (const std::string& pattern : names.patterns) entries.push_back("re:" + pattern);
  return entries;
}

Config Activations(const Scheme& scheme, const Terms& terms) {
  if (scheme.inputs == Inputs::kWide) return {};
  if (scheme.inputs == Inputs::kDynamicByTensor) return Arguments(terms, "tensor", true);
  if (scheme.inputs == Inputs::kDynamic) return Arguments(terms, terms.activation_strategy, true);
  Config arguments = Arguments(terms, terms.strategy, false);
  // Only the global scale is stored.
  if (scheme.w4a4()) arguments["dynamic"] = "local";
  return arguments;
}

Config Group(const Scheme& scheme, const Config& targets) {
  const Terms& terms = *TermsOf(scheme.format);
  return {
      {"targets", targets},
      {"format", terms.container},
      {"weights", Arguments(terms, terms.strategy, false)},
      {"input_activations", Activations(scheme, terms)},
      {"output_activations", nullptr},
  };
}

// compressed-tensors warns of each target that is not the first to match some module. So a group
// has one expression, and "Linear" comes last of all.
Config Targets(const Names& names, bool one_by_one) {
  Config targets = one_by_one ? Config(names.stored) : Config::array();
  std::ranges::copy(names.spelled_out, std::back_inserter(targets));
  return targets;
}

Config Describe(const Description& description, std::map<std::string, Config>& /*files*/) {
  Config groups = Config::object();
  std::string_view container = TermsOf(description.scheme.format)->container;
  for (const auto& [scheme, names] : description.others) {
    Config targets = Targets(names, description.names_usual);
    targets.push_back("re:" + absl::StrJoin(names.patterns, "|"));
    const std::string name = absl::StrCat("group_", groups.size() + 1);
    groups[name] = Group(scheme, targets);
    if (TermsOf(scheme.format)->container != container) container = "mixed-precision";
  }
  Config targets = Targets(description.usual, description.names_usual);
  targets.push_back("Linear");
  groups["group_0"] = Group(description.scheme, targets);
  Config config = {
      {"quant_method", "compressed-tensors"},
      {"format", container},
      {"quantization_status", "compressed"},
      {"config_groups", groups},
      {"ignore", Entries(description.kept)},
      {"kv_cache_scheme", description.kv_cache
                              ? Arguments(*TermsOf(FormatOf<Fp8Tensor>()), "tensor", false)
                              : Config()}};
  if (description.restore_on_load) config["dequantize"] = true;
  return config;
}

absl::StatusOr<Scheme> ReadScheme(const Config& group) {
  const Config& weights = Member(group, "weights");
  const auto terms =
      std::ranges::find_if(AllTerms(), [&](const Terms& one) { return Describes(weights, one); });
  if (terms == AllTerms().end())
    return Invalid("quantd does not read weights quantized as ", weights.dump(-1, ' ', true));
  const Config& inputs = Member(group, "input_activations");
  if (inputs.is_null()) return Scheme{terms->format, Inputs::kWide};
  if (Member(inputs, "dynamic") != true) return Scheme{terms->format, Inputs::kStatic};
  return Scheme{terms->format, Member(inputs, "strategy") == "tensor" ? Inputs::kDynamicByTensor
                                                                      : Inputs::kDynamic};
}

// Each entry is a module's name, an expression, or a class's name.
NameList ReadList(const Config& entries) {
  return {entries, Match::kWhole, Wildcards::kExpressions};
}

bool NamesLinear(const Config& entries) {
  return std::any_of(entries.begin(), entries.end(),
                     [](const Config& entry) { return entry == "Linear"; });
}

absl::StatusOr<Declared> Read(const Config& config) {
  for (const char* key : {"transform_config", "sparsity_config"}) {
    if (!Member(config, key).empty() && Member(Member(config, key), "format") != "dense")
      return Invalid("it has a ", key, ", which quantd does not undo");
  }
  std::vector<std::pair<Scheme, NameList>> groups;
  std::optional<Scheme> of_class;
  for (const Config& group : Member(config, "config_groups")) {
    QD_ASSIGN_OR_RETURN(const Scheme scheme, ReadScheme(group));
    groups.emplace_back(scheme, ReadList(Member(group, "targets")));
    if (!of_class && NamesLinear(Member(group, "targets"))) of_class = scheme;
  }
  if (groups.empty()) return Invalid("it has no config_groups");
  // A group that names a module goes before one that names its class.
  const auto find = [groups, of_class](const std::string& module) -> std::optional<Scheme> {
    for (const auto& [scheme, targets] : groups) {
      if (targets.Has(module)) return scheme;
    }
    return of_class;
  };
  return Declared{
      &kCompressedTensors,
      config,
      [find, first = of_class.value_or(groups[0].first)](const std::string& module) {
        return find(module).value_or(first);
      },
      [find](const std::string& module) { return find(module).has_value(); },
      [kept = ReadList(Member(config, "ignore")), all = NamesLinear(Member(config, "ignore"))](
          const std::string& module) { return all || kept.Has(module); },
      Member(Member(config, "kv_cache_scheme"), "dynamic") == false};
}

}  // namespace

const Dialect kCompressedTensors = {
    "compressed-tensors", Store, Describe, Read, {".k_scale", ".v_scale"}};

}  // namespace quantd
