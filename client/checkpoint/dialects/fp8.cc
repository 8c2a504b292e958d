// DeepSeek's dialect: FP8 in blocks. Other makers' releases have it by tensor.
#include "base/status_macros.h"
#include "client/checkpoint/dialects/dialect.h"
#include "client/checkpoint/dialects/name_list.h"

namespace quantd {
namespace {

absl::StatusOr<Storage> Store(Format format) {
  if (format.is<MxFp4>()) {
    return Storage{.format = format,
                   .data_type = "I8",
                   .scale = ".scale",
                   .scale_type = "U8",
                   .read_only = true};
  }
  if (!format.is<Fp8Block>() && !format.is<Fp8Tensor>())
    return Invalid("the fp8 dialect holds only fp8-block");
  // It multiplies, despite its name.
  return Storage{.format = format,
                 .usual_inputs = Inputs::kDynamic,
                 .scale = ".weight_scale_inv",
                 .scale_type = "F32",
                 .other_scales = {".scale", ".weight_scale"},
                 .read_only = format.is<Fp8Tensor>()};
}

Config Describe(const Description& description, std::map<std::string, Config>& /*files*/) {
  Config kept = description.kept.stored;
  for (const std::string& alias : description.kept.aliases) kept.push_back(alias);
  // transformers reads the first list, and the engines the second.
  return {{"quant_method", "fp8"},          {"fmt", "e4m3"},
          {"activation_scheme", "dynamic"}, {"weight_block_size", {128, 128}},
          {"modules_to_not_convert", kept}, {"ignored_layers", kept}};
}

absl::StatusOr<Declared> Read(const Config& quantization) {
  // The shapes cannot tell: a narrow weight's block scales look like row scales.
  const Config& block = Member(quantization, "weight_block_size");
  if (!block.is_null() && block != Config{128, 128})
    return Invalid("weight_block_size is ", block.dump(-1, ' ', true),
                   ", and quantd reads only [128,128]");
  const Config& ignored = Member(quantization, "ignored_layers");
  const NameList kept(ignored.is_null() ? Member(quantization, "modules_to_not_convert") : ignored,
                      Match::kAnyParts, Wildcards::kNone);
  const Scheme scheme{
      block.is_null() ? FormatOf<Fp8Tensor>() : FormatOf<Fp8Block>(),
      Member(quantization, "activation_scheme") == "static" ? Inputs::kStatic : Inputs::kDynamic};
  return Declared{&kDeepSeekFp8, quantization, [scheme](const std::string&) { return scheme; },
                  [](const std::string&) { return true; },
                  [kept](const std::string& module) { return kept.Has(module); }};
}

}  // namespace

const Dialect kDeepSeekFp8 = {"fp8", Store, Describe, Read};

}  // namespace quantd
