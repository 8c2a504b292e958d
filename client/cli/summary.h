// What a quantize, dequantize or cast did, or with no outcome what it would do.
#pragma once

#include <optional>
#include <string>

#include "client/checkpoint/pipeline.h"

namespace quantd {

struct Summary {
  const Plan& plan;
  std::string destination;
  std::optional<Outcome> outcome;
  std::string devices;
  double seconds = 0;

  std::string AsText() const;
  // Has every tensor's fate and error.
  std::string AsJson() const;
};

}  // namespace quantd
