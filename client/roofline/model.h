// Estimates a linear layer's time in BF16 and in a narrow format. docs/roofline.md has the
// formulas.
#pragma once

#include <compare>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/roofline/catalog.h"

namespace quantd::roofline {

// A cast that `quantctl bench` can time.
struct CastRun {
  std::string kernel;
  int64_t rows, columns;

  friend auto operator<=>(const CastRun&, const CastRun&) = default;
};

// In seconds.
struct Estimate {
  double bf16_gemm = 0, narrow_gemm = 0, cast = 0;
  // The op before the layer, which in fused inference the cast takes the place of.
  double bf16_overhead = 0;

  double speedup() const { return (bf16_gemm + bf16_overhead) / (narrow_gemm + cast); }
};

struct Model {
  Gpu gpu;
  Recipe recipe;
  bool inference = false, fused = false;
  // torchao's formulas, with their mistakes.
  bool torchao = false;

  // Refuses a recipe that the GPU has no units for.
  absl::Status Check() const;
  Estimate Of(const Layer& layer) const;

  // The casts that a layer needs.
  std::vector<CastRun> Casts(const Layer& layer) const;
  // Their measured time. No op comes before a benchmark's cast, so with `fused` it is scaled by the
  // share that the model says is left.
  double MeasuredCast(const Layer& layer,
                      const std::function<double(const CastRun&)>& seconds) const;
};

}  // namespace quantd::roofline
