// How each family of formats turns a region's largest magnitude into a scale.
//
// A scale type has:
//   Stored, kName          the type in memory, and its name
//   For(amax, context)     the scale of a region, from the F32 bits of its largest magnitude
//   stored, finite         what is written; whether the region's elements are encoded at all
//   factor, kDivides       elements are multiplied by `factor`, or with kDivides divided by it
//   Apply(x)               that step
//   Value(stored, context) what a decoded element is multiplied by
// One that has a global scale sets it in the context, with SetGlobal(g) or from SetAmax(amax).
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <string_view>

#include "kernels/bits.h"
#include "kernels/element.h"
#include "kernels/pack.h"

namespace quantd {

enum class Rule : uint8_t {
  kNone,
  kFloor,
  kCeil,
  kEven,
  kRceil,
  kNearest,
  kAmax,
  kSearch,
  kSubnormal,
  kTraining,
};

constexpr std::string_view NameOf(Rule rule) {
  return std::array{"",        "floor", "ceil",   "even",      "rceil",
                    "nearest", "amax",  "search", "subnormal", "training"}[static_cast<size_t>(
      rule)];
}

// What an F32 scale is rounded up to before the elements are divided by it.
enum class ScaleRounding : uint8_t { kNone, kPowerOfTwo, kBf16, kF16 };

// Everything outside a region that its scale depends on.
struct ScaleContext {
  Rule rule = Rule::kNone;
  ScaleRounding rounding = ScaleRounding::kNone;
  // Use no conversion instruction.
  bool software = false;
  // Dequantize only: `global` holds 1/g, and block scales are divided by it.
  bool global_divides = false;
  float amax_cap = std::numeric_limits<float>::infinity();
  // The least E4M3 code that a search may give an NVFP4 block.
  int least_code = 1;
  // The tensor's largest magnitude, and the NVFP4 global scale with its reciprocal.
  uint32_t tensor_amax = 0;
  float global = 1;
  float global_reciprocal = 1;
};

QD_SHARED float RoundScaleUp(float scale, ScaleRounding rounding) {
  const auto keep_top = [scale](uint32_t dropped) {
    return FloatFrom((BitsOf(scale) + dropped) & ~dropped);
  };
  if (rounding == ScaleRounding::kNone) return scale;
  if (rounding == ScaleRounding::kPowerOfTwo) return keep_top(0x7FFFFF);
  if (rounding == ScaleRounding::kBf16) return keep_top(0xFFFF);
  if (scale < 0x1p-14F) return ceilf(scale * 0x1p24F) * 0x1p-24F;
  return Min(keep_top(0x1FFF), 65504.0F);
}

// The FP8 formats: an F32 that maps the largest magnitude to 448.
struct FloatScale {
  static constexpr std::string_view kName = "f32";
  using Stored = float;
  static constexpr bool kDivides = true;
  Stored stored;
  bool finite;
  float factor;
  float reciprocal;

  static QD_SHARED FloatScale For(uint32_t amax, const ScaleContext& context) {
    const float capped = Max(Min(FloatFrom(amax), context.amax_cap), 1e-12F);
    const float scale =
        RoundScaleUp(Quotient(capped, E4M3::kLargest, 1 / E4M3::kLargest), context.rounding);
    return {IsFinite(amax) ? scale : FloatFrom(kQuietNanBits), IsFinite(amax), scale,
            Reciprocal(scale)};
  }

  // Gives the code that a true division gives, for three multiplications. The remainder is formed
  // negated so that a zero keeps its sign; the clamp keeps an overflow from becoming NaN.
  template <bool kMayOverflow = true>
  QD_SHARED float Apply(float x) const {
    const float estimate = kMayOverflow ? ClampMagnitude(x * reciprocal, 1024) : x * reciprocal;
    return fmaf(fmaf(estimate, factor, -x), -reciprocal, estimate);
  }

  static QD_SHARED float Value(Stored stored, const ScaleContext& /*context*/) { return stored; }
};

inline constexpr int kIntegerCandidates = 10;

// A number that a 16-bit type holds, which maps the largest magnitude to half a step past E's
// largest: for four bits, to 7.5.
template <class E>
struct IntegerScale {
  static constexpr std::string_view kName = "f32";
  using Stored = float;
  static constexpr bool kDivides = false;
  // A search maps it to each of these in turn. Ties keep the earlier. With eight bits, BF16 has no
  // scales a quarter of a step apart, and clipping gains nothing.
  static QD_SHARED float Top(int n) {
    const int quarters = E::kStoredBits == 8 ? -3 * n : (n % 2 == 1 ? (n + 1) / 2 : -n / 2);
    return E::kLargest + 0.5F + 0.25F * static_cast<float>(quarters);
  }
  Stored stored;
  bool finite;
  float factor;

  static QD_SHARED IntegerScale For(uint32_t amax, const ScaleContext& context, int n = 0) {
    const float scale = RoundScaleUp(
        Max(FloatFrom(amax), 1e-12F) * Reciprocal(Top(n)),
        context.rounding == ScaleRounding::kNone ? ScaleRounding::kBf16 : context.rounding);
    return {IsFinite(amax) ? scale : FloatFrom(kQuietNanBits), IsFinite(amax), 1 / scale};
  }

  // The squared error of one chunk, in units of this scale, summed from the first element on.
  QD_SHARED float Error(const ChunkValues& chunk) const {
    float error = 0;
    QD_UNROLL
    for (const float x : chunk.at) {
      const float scaled = Apply(x);
      const float difference = scaled - (E::Rounded(scaled) - E::kRounder);
      error += difference * difference;
    }
    return error;
  }

  // A region's error, which is its chunks' added in pairs, in units of the first candidate.
  QD_SHARED float Comparable(float error, const IntegerScale& first) const {
    const float ratio = stored * first.factor;
    return error * (ratio * ratio);
  }

  QD_SHARED float Apply(float x) const { return x * factor; }

  static QD_SHARED float Value(Stored stored, const ScaleContext& /*context*/) { return stored; }
};

// The smallest power of two that is at least `x`, as an E8M0 code.
QD_SHARED uint32_t CeilToE8m0(float x, [[maybe_unused]] bool software) {
#if defined(__CUDA_ARCH_FAMILY_SPECIFIC__) && __CUDA_ARCH__ >= 1000
  if (!software) {
    uint16_t pair;
    asm("cvt.rp.satfinite.ue8m0x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    return pair & 0xFF;
  }
#endif
  return BitsOf(x) <= 0x400000 ? 0 : (BitsOf(x) + 0x7FFFFF) >> 23;
}

// A power of two, whose exponent `Exponent::Of` chooses.
template <class Exponent>
struct E8m0Scale {
  static constexpr std::string_view kName = "e8m0";
  using Stored = uint8_t;
  static constexpr bool kDivides = false;
  Stored stored;
  bool finite;
  float factor;

  static QD_SHARED E8m0Scale For(uint32_t amax, const ScaleContext& context) {
    const uint32_t code = Exponent::Of(amax, context);
    return {static_cast<Stored>(IsFinite(amax) ? code : 255), IsFinite(amax),
            FloatFrom((254 - code) << 23)};
  }

  QD_SHARED float Apply(float x) const { return x * factor; }

  static QD_SHARED float Value(Stored stored, const ScaleContext& /*context*/) {
    // The end codes, 2^-127 and NaN, are the two with the top mantissa bit set.
    return FloatFrom((uint32_t{stored} << 23) | (stored == 0 || stored == 255 ? 0x400000 : 0));
  }
};

// The exponent of `amax + bump`, less E's largest exponent.
template <class E>
QD_SHARED uint32_t SharedExponent(uint32_t amax, uint32_t bump) {
  return Max(static_cast<int>((amax + bump) >> 23) - E::kMaxExponent, 0);
}

template <class E>
struct MxExponent {
  static QD_SHARED uint32_t Of(uint32_t amax, const ScaleContext& context) {
    if (context.rule == Rule::kRceil) {
      return CeilToE8m0(FloatFrom(amax) * (1 / E::kLargest), context.software);
    }
    const uint32_t even = context.rule == Rule::kEven ? 1U << (22 - E::kMantissaBits) : 0;
    return SharedExponent<E>(amax, context.rule == Rule::kCeil ? 0x7FFFFF : even);
  }
};

struct Mx4Exponent {
  static QD_SHARED uint32_t Of(uint32_t amax, const ScaleContext& context) {
    uint32_t bump = 0;
    if (context.rule == Rule::kEven) bump = 0x1FFFFF;
    if (context.rule == Rule::kNearest) bump = 0x4AFB0C;
    if (context.rule == Rule::kCeil) bump = 0x7FFFFF;
    return Min(SharedExponent<E2M1>(amax, bump), 252U);
  }
};

}  // namespace quantd
