#include "client/checkpoint/dialects/dialect.h"

#include <algorithm>

#include "base/status_macros.h"
#include "client/checkpoint/model/names.h"

namespace quantd {
namespace {

bool HasModelOptFile(const Model& model) { return model.side_files.contains(kModelOptConfigName); }

}  // namespace

Storage Declared::StorageOf(const std::string& module) const {
  return dialect->store(scheme_of(module).format).value();
}

absl::StatusOr<const Dialect*> FindDialect(std::string_view name) {
  for (const Dialect* dialect : {&kCompressedTensors, &kDeepSeekFp8, &kModelOpt, &kGptOss}) {
    if (dialect->name == name) return dialect;
  }
  return Invalid("unknown dialect \"", name,
                 "\"; quantd has compressed-tensors, fp8, modelopt and mxfp4");
}

bool DeclaresQuantization(const Model& model) {
  return !model.Setting(kQuantizationKey).is_null() || HasModelOptFile(model);
}

absl::StatusOr<Declared> ReadDeclared(const Model& model) {
  const Config& quantization = model.Setting(kQuantizationKey);
  if (Member(quantization, "quant_method").is_null() && HasModelOptFile(model)) {
    QD_ASSIGN_OR_RETURN(const File file, model.directory->Open(kModelOptConfigName));
    QD_ASSIGN_OR_RETURN(const Config own, ReadConfig(file));
    return About(file.path().native(), kModelOpt.read(Member(own, "quantization")));
  }
  if (quantization.is_null())
    return Invalid(model.path.native(), " has no quantization_config in a config.json");
  const std::string path = model.path / kConfigName;
  QD_ASSIGN_OR_RETURN(const Dialect* dialect,
                      About(path, FindDialect(Text(Member(quantization, "quant_method")))));
  QD_ASSIGN_OR_RETURN(Declared declared, About(path, dialect->read(quantization)));
  // DeepSeek-V4 says so outside its quantization_config.
  if (dialect == &kDeepSeekFp8 &&
      (model.Setting("expert_dtype") == "fp4" || Member(quantization, "expert_dtype") == "fp4")) {
    declared.scheme_of = [rest = declared.scheme_of](const std::string& module) {
      return ExpertsOf(module).empty() ? rest(module) : Scheme{FormatOf<MxFp4>()};
    };
  }
  return declared;
}

}  // namespace quantd
