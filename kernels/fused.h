// The ops that a cast can compute first. docs/formats.md is the contract.
//
// Each is one type here and one entry in `FusedOps`. Its buffers, checks, kernels, metric labels
// and benchmarks follow from that. A row of its result or of an operand is a number of equal
// *runs*.
//
// Unless it is a norm, an op has Apply, which maps the elements at one place in each input run to
// those in each result run. Apply is written once, for a back end's vector V of 16-bit numbers,
// whose every operation rounds:
//   a * b, a + b, a[i]           a[i] is an F32
//   V::Of(f)                     the vector of f(i)
//   a.AtMost(x), a.AtLeast(x)    these keep a NaN
//   a.Silu(), a.Sigmoid()        the functions below
//   a.Through<f>(i)              f(a[i]), as an F32
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <string_view>

#include "kernels/bits.h"
#include "kernels/format.h"

namespace quantd {

// The numbers are those of the C interface and of the protocol.
enum class FusedOp : uint8_t { kNone, kSiluMul, kRmsNorm, kAddRmsNorm, kSiluMulBackward };

struct FusedOptions {
  // SiLU-mul, both ways.
  float limit = std::numeric_limits<float>::infinity(), alpha = 1, beta = 0;
  // RMSNorm. Its weight has the type of the values, unless it is F32.
  float epsilon = 1e-6F;
  bool weight_plus_one = false, f32_weight = false;

  QD_SHARED bool limited() const { return IsFinite(BitsOf(limit)); }
  QD_SHARED bool gates_plainly() const { return !limited() && alpha == 1 && beta == 0; }
};

// A norm sums its squares by chunks, then by segments of 32 chunks, and then the segments.
inline constexpr int kSegmentChunks = 32, kMaxSegments = 256;

// The F32 nearest to e^x.
QD_SHARED float Exponential(float x) { return static_cast<float>(exp(double{x})); }

// These two are PyTorch's formulas, in F32.
QD_SHARED float Silu(float x) { return x / (1 + Exponential(-x)); }
QD_SHARED float Sigmoid(float x) { return 1 / (1 + Exponential(-x)); }

// The sigmoid to within a few units of F32's last place, from operations that every processor
// rounds alike. It is zero where it would be subnormal.
QD_SHARED float Logistic(float x) {
  // e^y is 2^n 2^r. Adding the rounder leaves n, as an F32's exponent, in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127, kLog2e = 0x1.715476p0F;
  const float y = ClampMagnitude(-x, 88);
  const float shifted = fmaf(y, kLog2e, kRounder), r = fmaf(y, kLog2e, kRounder - shifted);
  const float high = fmaf(fmaf(0x1.5bb9e4p-10F, r, 0x1.3ceab6p-7F), r, 0x1.c6b754p-5F);
  const float series = fmaf(fmaf(fmaf(high, r, 0x1.ebf9bcp-3F), r, 0x1.62e42ap-1F), r, 1);
  const float sum = fmaf(series, FloatFrom(BitsOf(shifted) << 23), 1);
#ifndef __CUDA_ARCH__
  // As a GPU's Reciprocal gives.
  if (sum > 0x1p126F) return 0;
#endif
  return Reciprocal(sum);
}

// SiLU and its derivative, from that.
QD_SHARED float SiluValue(float x) { return x * Logistic(x); }
QD_SHARED float SiluSlope(float x) { return fmaf(SiluValue(x), 1 - Logistic(x), Logistic(x)); }

QD_SHARED float ReciprocalRms(float squares, float columns, float epsilon) {
  return 1 / sqrtf(squares / columns + epsilon);
}

struct FusedDefaults {
  // The runs in a row of the result, and in a row of each operand. The values' runs come first in
  // Apply's inputs.
  static constexpr int kResultRuns = 1, kValueRuns = 1, kGradientRuns = 0;
  // It divides each row by its root mean square, and takes a weight.
  static constexpr bool kNormalizes = false;
  // It first adds a residual, and gives that sum too.
  static constexpr bool kAdds = false;
};

// What is cast if there is no op.
struct NotFused : FusedDefaults {
  static constexpr FusedOp kId = FusedOp::kNone;
  static constexpr std::string_view kName = "none";
};

struct SiluMul : FusedDefaults {
  static constexpr FusedOp kId = FusedOp::kSiluMul;
  static constexpr std::string_view kName = "silu-mul";
  static constexpr int kValueRuns = 2;

  template <class V>
  static QD_IN_KERNEL V Gate(const FusedOptions& options, const V& given) {
    return options.limited() ? given.AtMost(options.limit) : given;
  }

  template <class V>
  static QD_IN_KERNEL V Up(const FusedOptions& options, const V& given) {
    const V up = options.limited() ? given.AtMost(options.limit).AtLeast(-options.limit) : given;
    return options.beta == 0 ? up : V::Of([&](int i) { return up[i] + options.beta; });
  }

  template <class V>
  static QD_IN_KERNEL V Opening(const FusedOptions& options, const V& gate) {
    return V::Of([&](int i) { return gate[i] * options.alpha; }).Sigmoid();
  }

  template <class V>
  static QD_IN_KERNEL void Apply(const FusedOptions& options, const V (&in)[2], V (&out)[1]) {
    const V gate = Gate(options, in[0]), up = Up(options, in[1]);
    out[0] = (options.alpha == 1 ? gate.Silu() : gate * Opening(options, gate)) * up;
  }
};

// The gradients of SiLU-mul's gates and ups, from that of its result, rounded where autograd
// rounds.
struct SiluMulBackward : FusedDefaults {
  static constexpr FusedOp kId = FusedOp::kSiluMulBackward;
  static constexpr std::string_view kName = "silu-mul-backward";
  static constexpr int kResultRuns = 2, kValueRuns = 2, kGradientRuns = 1;

  template <class V>
  static QD_IN_KERNEL void Apply(const FusedOptions& options, const V (&in)[3], V (&out)[2]) {
    const V gate = SiluMul::Gate(options, in[0]);
    const V of_activation = in[2] * SiluMul::Up(options, in[1]);
    if (options.alpha == 1) {
      out[0] = V::Of([&](int i) { return of_activation[i] * gate.template Through<SiluSlope>(i); });
      out[1] = in[2] * V::Of([&](int i) { return gate.template Through<SiluValue>(i); });
    } else {
      const V s = SiluMul::Opening(options, gate), of_s = of_activation * gate;
      const V of_scaled = V::Of([&](int i) { return of_s[i] * (1 - s[i]) * s[i]; });
      out[0] = of_activation * s + V::Of([&](int i) { return of_scaled[i] * options.alpha; });
      out[1] = in[2] * (gate * s);
    }
    if (!options.limited()) return;
    const V up = in[1].AtMost(options.limit).AtLeast(-options.limit);
    out[0] = V::Of([&](int i) { return gate[i] == in[0][i] ? out[0][i] : 0; });
    out[1] = V::Of([&](int i) { return up[i] == in[1][i] ? out[1][i] : 0; });
  }
};

struct RmsNorm : FusedDefaults {
  static constexpr FusedOp kId = FusedOp::kRmsNorm;
  static constexpr std::string_view kName = "rms-norm";
  static constexpr bool kNormalizes = true;
};

struct AddRmsNorm : RmsNorm {
  static constexpr FusedOp kId = FusedOp::kAddRmsNorm;
  static constexpr std::string_view kName = "add-rms-norm";
  static constexpr bool kAdds = true;
};

using FusedOps = TypeList<SiluMul, RmsNorm, AddRmsNorm, SiluMulBackward>;

// An op's type as run-time values.
struct FusedInfo {
  FusedOp id;
  std::string_view name;
  int result_runs, value_runs, gradient_runs;
  bool normalizes, adds;
};

// By number, from kNone on.
inline constexpr auto kFusedInfo = []<class... O>(TypeList<O...>) {
  constexpr auto kOf = []<class One>(One) {
    return FusedInfo{One::kId,           One::kName,       One::kResultRuns, One::kValueRuns,
                     One::kGradientRuns, One::kNormalizes, One::kAdds};
  };
  return std::array{kOf(NotFused{}), kOf(O{})...};
}(FusedOps{});

inline constexpr auto kFusedOps = []<class... O>(TypeList<O...>) {
  return std::array{O::kId...};
}(FusedOps{});

static_assert([] {
  for (size_t i = 0; i < kFusedInfo.size(); ++i) {
    if (static_cast<size_t>(kFusedInfo[i].id) != i) return false;
  }
  return true;
}());

constexpr const FusedInfo& InfoOf(FusedOp op) { return kFusedInfo.at(static_cast<size_t>(op)); }
constexpr std::string_view NameOf(FusedOp op) { return InfoOf(op).name; }

// Calls `visit` with a value of the type of `op`.
template <class Visitor>
void VisitFusedOp(FusedOp op, const Visitor& visit) {
  [&]<class... O>(TypeList<O...>) { ((op == O::kId ? visit(O{}) : void()), ...); }(FusedOps{});
}

}  // namespace quantd
