// gpt-oss's dialect: its stacks of experts in MXFP4, and nothing else.
#include <algorithm>

#include "base/status_macros.h"
#include "client/checkpoint/dialects/dialect.h"
#include "client/checkpoint/dialects/name_list.h"

namespace quantd {
namespace {

bool IsExperts(const std::string& module) { return module.ends_with(".experts"); }

absl::StatusOr<Storage> Store(Format format) {
  if (!format.is<MxFp4>()) return Invalid("the mxfp4 dialect holds only mxfp4");
  return Storage{.format = format,
                 .data = "_blocks",
                 .data_type = "U8",
                 .scale = "_scales",
                 .scale_type = "U8",
                 .stacks = true};
}

Config Describe(const Description& description, std::map<std::string, Config>& /*files*/) {
  std::vector<std::string> kept = {"model.layers.*.self_attn", "model.layers.*.mlp.router",
                                   "model.embed_tokens", "lm_head"};
  std::ranges::copy_if(description.kept.stored, std::back_inserter(kept), IsExperts);
  return {{"quant_method", "mxfp4"}, {"modules_to_not_convert", kept}};
}

absl::StatusOr<Declared> Read(const Config& quantization) {
  const NameList kept(Member(quantization, "modules_to_not_convert"), Match::kWhole,
                      Wildcards::kGlobs);
  return Declared{&kGptOss, quantization,
                  [](const std::string&) { return Scheme{FormatOf<MxFp4>()}; }, IsExperts,
                  [kept](const std::string& module) { return kept.Has(module); }};
}

}  // namespace

const Dialect kGptOss = {"mxfp4", Store, Describe, Read};

}  // namespace quantd
