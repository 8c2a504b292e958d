// Changes a draft's layers until its loaders take it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/checkpoint/choose/chooser.h"

namespace quantd {

struct Cure {
  const Chooser& chooser;
  const Audience& audience;
  // Of the layers' bytes, which must stay quantized.
  int64_t least = 1;
  // Whether a loader that is untested may stay so.
  bool allows_untested = false;

  // Gives layers fp8-row where blocks are the trouble, and otherwise leaves them unquantized.
  // Absent if that is not enough, or undoes a setting. `adaptations` gets a line for each change.
  std::optional<Draft> operator()(Draft draft, std::vector<std::string>& adaptations) const;
};

}  // namespace quantd
