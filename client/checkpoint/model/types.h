// The number type that a config gives a model.
#pragma once

#include <optional>

#include "client/checkpoint/model/model.h"

namespace quantd {

// Where a config holds the model's own type, once `dtype` has been changed for a loader.
inline constexpr std::string_view kSourceTypeKey = "quantd_source_dtype";

// The type that a loader takes from the model unless it is told another.
DType DefaultType(const Model& model);
// As a config spells it. Absent if that is none of the three.
std::optional<DType> TypeNamed(const Config& name);
// The config's own, which may be null.
const Config& TypeName(const Model& model);
// In the configs of the model's parts too.
void SetType(Config& config, const Config& name);

}  // namespace quantd
