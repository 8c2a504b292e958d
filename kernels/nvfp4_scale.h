// NVFP4's scale types. kernels/scale.h says what such a type has.
#pragma once

#include <cstdint>
#include <string_view>

#include "kernels/scale.h"

namespace quantd {

// Under a smaller global scale, an element's factor would overflow. The training rule limits the
// factor instead.
inline constexpr float kMinGlobalScale = 0x1p-120F;
QD_SHARED float MinGlobalScale(Rule rule) {
  if (rule == Rule::kTraining) return 0x1p-128F;
  return rule == Rule::kSubnormal ? 8 * kMinGlobalScale : kMinGlobalScale;
}

// An E4M3 code, in its lowest byte, with its value.
struct BlockScale {
  uint32_t code;
  float value;

  // As Encode, from the F32 bits of a magnitude.
  static QD_SHARED BlockScale Nearest(uint32_t magnitude) {
    const float clamped = FloatFrom(Min(magnitude, BitsOf(E4M3::kLargest)));
    const uint32_t binade = Binade<E4M3>(clamped);
    const float rounder = FloatFrom(binade + (kDroppedBits<E4M3> << 23));
    const float sum = clamped + rounder;
    return {BitsOf(sum) + ((binade - kMinNormalBits<E4M3>) >> kDroppedBits<E4M3>), sum - rounder};
  }
};

// NVFP4: an E4M3 block scale under an F32 global one. The order of operations is part of the
// format.
struct TwoLevelScale {
  static constexpr std::string_view kName = "e4m3";
  using Stored = uint8_t;
  static constexpr bool kDivides = false;
  // The codes that the search tries, relative to the amax rule's.
  static constexpr int kSearchBelow = 2, kSearchAbove = 6;
  static constexpr int kLeastNormalCode = 8;
  Stored stored;
  bool finite;
  float factor;

  static QD_SHARED void SetGlobal(float g, ScaleContext& context) {
    context.global = g;
    context.global_reciprocal = IsModerate(BitsOf(g)) ? Reciprocal(g) : 1 / g;
  }

  // The search leaves room for block scales above the amax rule's.
  static QD_SHARED float GlobalFor(uint32_t amax, Rule rule) {
    const bool searches = rule == Rule::kSearch;
    const float top = searches ? 1536.0F : 2688.0F;
    if (IsModerate(amax))
      return Quotient(FloatFrom(amax), top, searches ? 1 / 1536.0F : 1 / 2688.0F);
    if (!IsFinite(amax)) return FloatFrom(kQuietNanBits);
    const float g = FloatFrom(amax) / top;
    return g < MinGlobalScale(rule) ? 1.0F : g;
  }

  static QD_SHARED void SetAmax(uint32_t amax, ScaleContext& context) {
    SetGlobal(GlobalFor(amax, context.rule), context);
  }

  // Whether every factor, and an eighth of it, is far from the ends of F32's range.
  static QD_SHARED bool HasModerateFactors(const ScaleContext& context) {
    return IsModerate(BitsOf(context.global));
  }

  // Under a moderate global scale, a quotient that is not moderate is clamped away.
  struct Quickly {
    QD_SHARED float operator()(float x, float by, float reciprocal) const {
      return Quotient(x, by, reciprocal);
    }
  };

  static QD_SHARED TwoLevelScale For(uint32_t amax, const ScaleContext& context) {
    if (HasModerateFactors(context)) return For(amax, context, Quickly{});
    return For(amax, context, [](float x, float by, float /*reciprocal*/) { return x / by; });
  }

  // The F32 bits of a block's scale before it is rounded.
  template <class Divide = Quickly>
  static QD_SHARED uint32_t Ideal(uint32_t amax, const ScaleContext& context, Divide divide = {}) {
    const float ideal = divide(divide(FloatFrom(amax), E2M1::kLargest, 1 / E2M1::kLargest),
                               context.global, context.global_reciprocal);
    return Max(BitsOf(ideal),
               context.rule == Rule::kSubnormal ? BitsOf(0x1p-9F) : kMinNormalBits<E4M3>);
  }

  template <class Divide>
  static QD_SHARED TwoLevelScale For(uint32_t amax, const ScaleContext& context, Divide divide) {
    const bool finite = IsFinite(Max(amax, BitsOf(context.global)));
    const auto [code, rounded] = BlockScale::Nearest(Ideal(amax, context, divide));
    return {static_cast<Stored>(finite ? code : kE4m3Nan), finite,
            divide(context.global_reciprocal, rounded, Reciprocal(rounded))};
  }

  static QD_SHARED TwoLevelScale FromCode(uint32_t code, const ScaleContext& context) {
    return {static_cast<Stored>(code), true, context.global_reciprocal / Decode<E4M3>(code)};
  }

  // The offset of the search's nth candidate: 0, -1, 1, -2, 2, 3, ... Ties keep the earlier.
  static QD_SHARED int SearchOffset(int n) {
    if (n > 2 * kSearchBelow) return n - kSearchBelow;
    return n % 2 == 1 ? -(n + 1) / 2 : n / 2;
  }

  // The nearby scale that leaves `block` the least squared error. The error is measured in units
  // of the global scale, where it cannot underflow, and summed from the first element to the last.
  QD_SHARED TwoLevelScale Search(const ChunkValues& block, const ScaleContext& context) const {
    TwoLevelScale best = *this;
    float least = FloatFrom(kInfinityBits);
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int n = 0; finite && n <= kSearchBelow + kSearchAbove; ++n) {
      const uint32_t code =
          Min<uint32_t>(Max(stored + SearchOffset(n), context.least_code), E4M3::kLargestCode);
      const TwoLevelScale candidate = FromCode(code, context);
      const float scale = Decode<E4M3>(code);
      float error = 0;
      QD_UNROLL
      for (const float x : block.at) {
        const float restored = RoundMagnitude<E2M1>(candidate.Apply(fabsf(x))) * scale;
        const float difference = fabsf(x) * context.global_reciprocal - restored;
        error += difference * difference;
      }
      if (error < least) {
        least = error;
        best = candidate;
      }
    }
    return best;
  }

  QD_SHARED float Apply(float x) const { return x * factor; }

  static QD_SHARED float Value(Stored stored, const ScaleContext& context) {
    const float scale = Decode<E4M3>(stored);
    return context.global_divides ? scale / context.global : scale * context.global;
  }
};

// NVFP4 by TransformerEngine's arithmetic. It starts from the reciprocal of the global scale, lets
// a block's scale fall to zero, and gives a product of -0 the code of +0.
struct TrainingScale {
  static constexpr std::string_view kName = TwoLevelScale::kName;
  using Stored = uint8_t;
  static constexpr bool kDivides = false;
  Stored stored;
  bool finite;
  float factor;

  static QD_SHARED void SetGlobal(float g, ScaleContext& context) {
    context.global = g;
    context.global_reciprocal = Min(1 / g, kLargestFloat);
  }

  static QD_SHARED void SetAmax(uint32_t amax, ScaleContext& context) {
    constexpr float kTop = E4M3::kLargest * E2M1::kLargest;
    context.global_reciprocal = amax == 0 ? 1 : Min(kTop / FloatFrom(amax), kLargestFloat);
    context.global = IsFinite(amax) ? 1 / context.global_reciprocal : FloatFrom(kQuietNanBits);
  }

  // Here no product with a 16-bit value may underflow to zero either, which would drop its sign.
  static QD_SHARED bool HasModerateFactors(const ScaleContext& context) {
    return BitsOf(context.global) - (67U << 23) < (67U << 23);
  }

  static QD_SHARED uint32_t Ideal(uint32_t amax, const ScaleContext& context) {
    return BitsOf(FloatFrom(amax) * (context.global_reciprocal * (1 / E2M1::kLargest)));
  }

  static QD_SHARED float FactorFor(float scale, const ScaleContext& context) {
    const float value = scale * context.global;
    // The reciprocal of zero may come out as a NaN, which fminf passes over.
    return fminf(HasModerateFactors(context) ? Reciprocal(value) : 1 / value, kLargestFloat);
  }

  static QD_SHARED TrainingScale For(uint32_t amax, const ScaleContext& context) {
    const bool finite = IsFinite(Max(amax, BitsOf(context.global)));
    const auto [code, rounded] = BlockScale::Nearest(Ideal(amax, context));
    return {static_cast<Stored>(finite ? code : kE4m3Nan), finite, FactorFor(rounded, context)};
  }

  static QD_SHARED TrainingScale FromCode(uint32_t code, const ScaleContext& context) {
    return {static_cast<Stored>(code), true, FactorFor(Decode<E4M3>(code), context)};
  }

  QD_SHARED float Apply(float x) const { return x * factor + 0.0F; }

  static QD_SHARED float Value(Stored stored, const ScaleContext& context) {
    return TwoLevelScale::Value(stored, context);
  }
};

// The NVFP4 global scale of a tensor with this amax.
inline float GlobalScaleFor(uint32_t amax, Rule rule) {
  if (rule != Rule::kTraining) return TwoLevelScale::GlobalFor(amax, rule);
  ScaleContext context;
  TrainingScale::SetAmax(amax, context);
  return context.global;
}

}  // namespace quantd
