#include "client/checkpoint/model/types.h"

namespace quantd {

const Config& TypeName(const Model& model) {
  return model.Setting(model.Setting("dtype").is_null() ? "torch_dtype" : "dtype");
}

std::optional<DType> TypeNamed(const Config& name) {
  if (name == "bfloat16") return DType::kBf16;
  if (name == "float16") return DType::kF16;
  return name == "float32" ? std::optional(DType::kF32) : std::nullopt;
}

DType DefaultType(const Model& model) {
  if (const std::optional<DType> named = TypeNamed(TypeName(model))) return *named;
  for (const auto& [name, tensor] : model.tensors) {
    if (const std::optional<DType> dtype = WideType(tensor->dtype);
        dtype && name.ends_with("weight"))
      return *dtype;
  }
  return DType::kBf16;
}

void SetType(Config& config, const Config& name) {
  if (!config.contains("torch_dtype")) config["dtype"] = name;
  const auto set = [&](Config& part, const auto& again) -> void {
    for (const auto& [key, value] : part.items()) {
      if (key == "dtype" || key == "torch_dtype") value = name;
      if (value.is_object() && key.ends_with("_config") && key != "quantization_config")
        again(value, again);
    }
  };
  set(config, set);
}

}  // namespace quantd
