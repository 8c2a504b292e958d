#include "client/checkpoint/calibration/ranges.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/status_macros.h"
#include "client/checkpoint/calibration/statistics.h"
#include "client/checkpoint/model/names.h"

namespace quantd {
namespace {

// Over a measured maximum, which other text will pass.
constexpr float kHeadroom = 4;

}  // namespace

Ranges::Ranges(const Model& model, const Architecture& architecture,
               std::span<const TensorChoice> choices, const Statistics* statistics)
    : estimates_(model, architecture, choices), statistics_(statistics) {}

absl::StatusOr<float> Ranges::OfInput(const Layer& layer, std::string_view module) {
  const bool inner = layer.routed && IsDownProjection(LeafOf(module));
  float& amax = known_[{&layer, inner}];
  if (amax > 0) return amax;
  if (statistics_ != nullptr) amax = kHeadroom * statistics_->Amax(module);
  if (!std::isnormal(amax)) {
    QD_ASSIGN_OR_RETURN(amax, estimates_.OfInput(layer, module));
  }
  if (!std::isnormal(amax * amax)) amax = RangeOfAScaleOfOne(layer.scheme->format);
  return amax;
}

std::optional<float> Ranges::KvScale(std::string_view module, size_t side) const {
  if (statistics_ == nullptr) return std::nullopt;
  float amax = statistics_->KvAmax(module, side);
  // MLA caches the input of this projection, beside a part of the keys, under one scale.
  if (const float latent = statistics_->Amax(absl::StrCat(module, ".kv_b_proj")); latent > 0)
    amax = std::max(latent, statistics_->KvAmax(module, 0));
  const float scale = kHeadroom * amax / E4M3::kLargest;
  return std::isnormal(scale) ? std::optional(scale) : std::nullopt;
}

}  // namespace quantd
