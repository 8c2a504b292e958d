// The dialect of NVIDIA's Model Optimizer.
#include "client/checkpoint/dialects/modelopt.h"

#include <algorithm>
#include <memory>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "base/version.h"
#include "client/checkpoint/dialects/dialect.h"
#include "client/checkpoint/dialects/name_list.h"
#include "client/checkpoint/model/names.h"

namespace quantd {
namespace {

constexpr std::string_view kMixed = "MIXED_PRECISION";

struct Algorithm {
  std::string_view name;
  Scheme scheme;
};

constexpr std::array<Algorithm, 6> kAlgorithms = {{
    {"NVFP4", {FormatOf<NvFp4>(), Inputs::kStatic}},
    {"W4A16_NVFP4", {FormatOf<NvFp4>()}},
    {"FP8", {FormatOf<Fp8Tensor>(), Inputs::kStatic}},
    {"FP8_PER_CHANNEL_PER_TOKEN", {FormatOf<Fp8Row>(), Inputs::kDynamic}},
    {"FP8_PB_WO", {FormatOf<Fp8Block>(), Inputs::kDynamic}},
    {"MXFP8", {FormatOf<MxFp8>(), Inputs::kDynamic}},
}};

absl::StatusOr<Storage> Store(Format format) {
  if (format.is<NvFp4>()) {
    return Storage{.format = format,
                   .data_type = "U8",
                   .scale_type = "F8_E4M3",
                   .global_scale = ".weight_scale_2"};
  }
  const auto* found = std::ranges::find(
      kAlgorithms, format.index, [](const Algorithm& one) { return one.scheme.format.index; });
  if (found == kAlgorithms.end())
    return Invalid("quantd writes the modelopt dialect only for nvfp4, and FP8 beside it; for ",
                   format->name, " use compressed-tensors");
  Storage storage{.format = format,
                  .usual_inputs = found->scheme.inputs,
                  .scale_type = format->fp8() ? "F32" : "U8",
                  .read_only = !format->fp8()};
  if (format.is<Fp8Tensor>()) storage.scale_shape = [](const Shape&) { return Shape{}; };
  if (format.is<Fp8Row>()) storage.scale_shape = [](const Shape& all) { return Shape{all[0]}; };
  if (format.is<Fp8Block>())
    storage.scale_shape = [](const Shape& all) { return Shape{all[0], 1, all[1], 1}; };
  return storage;
}

Config Exclusions(const Names& kept) {
  Config entries = Config::array();
  for (const std::vector<std::string>* names : {&kept.stored, &kept.aliases}) {
    for (const std::string& name : *names) {
      entries.push_back(ExcludesEveryLayerInSglang(name) ? name + "*" : name);
      if (name == ExpertsOf(name)) entries.push_back(name + ".*");
    }
  }
  return entries;
}

// An entry of `quantized_layers`.
Config Layer(const Scheme& scheme) {
  Config layer = {{"quant_algo", std::ranges::find(kAlgorithms, scheme, &Algorithm::scheme)->name}};
  if (scheme.format.is<NvFp4>()) layer["group_size"] = NvFp4::kRegionColumns;
  return layer;
}

Config Group(const Scheme& scheme, const Config& targets) {
  Config weights = {
      {"dynamic", false}, {"num_bits", scheme.format->element_bits}, {"type", "float"}};
  if (scheme.format.is<NvFp4>()) weights["group_size"] = NvFp4::kRegionColumns;
  Config group = {{"targets", targets}, {"weights", weights}};
  if (scheme.inputs == Inputs::kStatic) group["input_activations"] = weights;
  return group;
}

Config Describe(const Description& description, std::map<std::string, Config>& files) {
  const Config producer = {{"name", "quantd"}, {"version", kVersion}};
  const Config excluded = Exclusions(description.kept);
  const bool mixed = !description.others.empty() || !description.scheme.format.is<NvFp4>();
  const Config algorithm = mixed ? Config(kMixed) : Layer(description.scheme)["quant_algo"];
  Config own = {{"quant_algo", algorithm},
                {"kv_cache_quant_algo", description.kv_cache ? Config("FP8") : Config()},
                {"group_size", NvFp4::kRegionColumns},
                {"exclude_modules", excluded}};
  Config config = {
      {"quant_method", "modelopt"},
      {"quant_algo", algorithm},
      {"producer", producer},
      {"ignore", excluded},
      {"config_groups", {{"group_0", Group(description.scheme, Config::array({"Linear"}))}}}};
  if (description.kv_cache)
    config["kv_cache_scheme"] = {{"dynamic", false}, {"num_bits", 8}, {"type", "float"}};
  if (mixed) {
    std::vector<std::pair<Scheme, Names>> groups = description.others;
    groups.emplace(groups.begin(), description.scheme, description.usual);
    Config layers = Config::object();
    for (int number = 0; const auto& [scheme, names] : groups) {
      config["config_groups"][absl::StrCat("group_", number++)] = Group(scheme, names.stored);
      for (const std::vector<std::string>* list : {&names.stored, &names.aliases}) {
        for (const std::string& name : *list) layers[name] = Layer(scheme);
      }
    }
    own["quantized_layers"] = config["quantized_layers"] = layers;
  }
  files[std::string(kModelOptConfigName)] = {{"producer", producer}, {"quantization", own}};
  return config;
}

absl::StatusOr<Scheme> ReadScheme(const Config& layer) {
  const std::string name = absl::AsciiStrToUpper(Text(Member(layer, "quant_algo")));
  const auto* found = std::ranges::find(kAlgorithms, name, &Algorithm::name);
  if (found != kAlgorithms.end()) return found->scheme;
  return Invalid(
      "quant_algo is \"", name, "\", and quantd reads only ",
      absl::StrJoin(kAlgorithms, ", ",
                    [](std::string* out, const Algorithm& one) { out->append(one.name); }),
      " and mixes of them");
}

absl::Status ReadMix(const Config& layers, Declared& declared) {
  if (!layers.is_object() || layers.empty()) return Invalid("it has no quantized_layers");
  const auto schemes = std::make_shared<std::map<std::string, Scheme, std::less<>>>();
  for (const auto& [name, layer] : layers.items()) {
    QD_ASSIGN_OR_RETURN((*schemes)[name], About(name, ReadScheme(layer)));
    // A layer's experts may be listed one by one, or as a whole.
    if (!ExpertsOf(name).empty()) schemes->emplace(ExpertsOf(name), schemes->at(name));
  }
  const auto find = [schemes](const std::string& module) -> std::optional<Scheme> {
    for (const std::string_view name : {std::string_view(module), ExpertsOf(module)}) {
      if (const auto found = schemes->find(name); found != schemes->end()) return found->second;
    }
    return std::nullopt;
  };
  declared.scheme_of = [find, first = *ReadScheme(layers.front())](const std::string& module) {
    return find(module).value_or(first);
  };
  declared.targets = [find](const std::string& module) { return find(module).has_value(); };
  return absl::OkStatus();
}

// Takes the object of either of its two files.
absl::StatusOr<Declared> Read(const Config& quantization) {
  const NameList kept(ModelOptExclusions(quantization), Match::kWhole, Wildcards::kGlobs);
  Declared declared{.dialect = &kModelOpt,
                    .quantization = quantization,
                    .targets = [](const std::string&) { return true; },
                    .lists = [kept](const std::string& module) { return kept.Has(module); },
                    .kv_cache = Member(quantization, "kv_cache_quant_algo") == "FP8" ||
                                Member(Member(quantization, "kv_cache_scheme"), "num_bits") == 8};
  if (Member(quantization, "quant_algo") == kMixed) {
    QD_RETURN_IF_ERROR(ReadMix(Member(quantization, "quantized_layers"), declared));
    return declared;
  }
  QD_ASSIGN_OR_RETURN(const Scheme scheme, ReadScheme(quantization));
  declared.scheme_of = [scheme](const std::string&) { return scheme; };
  return declared;
}

}  // namespace

const Config& ModelOptExclusions(const Config& quantization) {
  return Member(quantization, quantization.contains("ignore") ? "ignore" : "exclude_modules");
}

bool ExcludesEveryLayerInSglang(std::string_view entry) {
  const std::string_view leaf = LeafOf(entry);
  return leaf == "q_a_proj" || leaf == "q_b_proj" || leaf == "kv_a_proj_with_mqa" ||
         leaf == "kv_b_proj";
}

const Dialect kModelOpt = {
    "modelopt", Store, Describe, Read, {".k_proj.k_scale", ".v_proj.v_scale"}};

}  // namespace quantd
