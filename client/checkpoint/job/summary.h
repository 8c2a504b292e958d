// The report of a quantize, dequantize or cast: what it did, or in a dry run what it would do.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/checkpoint/choose/target.h"
#include "client/checkpoint/fit/fit.h"
#include "client/checkpoint/output/runner.h"

namespace quantd {

struct Summary {
  std::string destination;
  const Model* source = nullptr;
  // Null unless it is a quantize.
  const Target* target = nullptr;
  Plan plan;
  // The source's side files that the output has.
  std::vector<std::string> copied;
  std::optional<JobPart> part;
  // What the statistics were gathered on. Null if there are none.
  Json calibration;
  // Absent unless it is a quantize to a size.
  std::optional<Fit> fit;
  // Absent in a dry run.
  std::optional<Written> written;
  double seconds = 0;

  // The tensors that held a NaN or an infinity, where the plan allows that.
  std::vector<std::string> Nonfinite() const;
  // Of those, and of tensors that overflow. The latter are added to the plan's warnings.
  std::vector<std::string> WarnOfResults();
  std::string AsText() const;
  // Has every tensor's fate and error.
  std::string AsJson() const;
};

}  // namespace quantd
