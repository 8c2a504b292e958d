// The output's model card.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "client/checkpoint/choose/target.h"

namespace quantd {

// The source's card, with its metadata and a paragraph that say how it was quantized. Empty if the
// source is not from the Hub and has no card with metadata. Metadata that its aliases would
// blow up is refused.
absl::StatusOr<std::string> CardFor(const Model& source, const Target& target, bool has_statistics);

}  // namespace quantd
