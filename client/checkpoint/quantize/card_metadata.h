// A model card's YAML metadata, made true of a job's output.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/model/model.h"

namespace quantd {

struct CardFacts {
  // The output's dialect and schemes. Empty if it is not quantized.
  std::vector<std::string> tags;
  bool loads_in_transformers = true;
};

// `text` is the source's. The result is empty if that is not a map in YAML.
absl::StatusOr<std::string> CardMetadata(const std::string& text, const Model& source,
                                         const CardFacts& facts);

}  // namespace quantd
