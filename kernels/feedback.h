// The arithmetic of casting rows so that a layer's output changes least.
// docs/calibration.md has the method.
//
// The back ends give the same bytes because each row takes these steps in the same order. A product
// over the directions is four sums of every fourth term, added in pairs. A block's error is summed
// from its first column, and of candidates that tie, the earlier is kept.
#pragma once

#include <cstdint>

#include "kernels/task.h"

namespace quantd {

template <class E>
QD_SHARED float Nearest(float x) {
  if constexpr (kIsInteger<E>) {
    return (Min(Max(E::kLeast, x), E::kLargest) + E::kRounder) - E::kRounder;
  } else {
    return copysignf(RoundMagnitude<E>(fabsf(x)), x);
  }
}

template <class F>
inline constexpr int kCandidates = kHasGlobalScale<F>                ? 13
                                   : kIsInteger<typename F::Element> ? 16
                                                                     : 3;

// `plain` is the scale that the format's rule gives, and the first candidate. Codes are tried at
// 0, -1, 1, -2, 2 and so on from it: for nvfp4, from -5 to 7.
template <class F, class Scale>
QD_SHARED Scale Candidate(const Scale& plain, uint32_t amax, const ScaleContext& context, int n) {
  if constexpr (kIsInteger<typename F::Element>) {
    return Scale::For(amax, context, n);
  } else {
    const int code = plain.stored + (n > 10 ? n - 5 : n % 2 == 1 ? -(n + 1) / 2 : n / 2);
    if constexpr (kHasGlobalScale<F>) {
      return Scale::FromCode(Min(Max(code, context.least_code), int{E4M3::kLargestCode}), context);
    } else {
      const int exponent = Min(Max(code, 0), 253);
      return {static_cast<uint8_t>(exponent), true, PowerOfTwo(127 - exponent)};
    }
  }
}

// Of what Nearest has given.
template <class E>
QD_SHARED uint32_t CodeOf(float element) {
  if constexpr (kIsInteger<E>) {
    return BitsOf(element + E::kRounder) & E::kMask;
  } else {
    return Encode<E>(element);
  }
}

// `scaled` is a target times a candidate's factor.
template <class F>
QD_SHARED void AddError(float scaled, float weight, float& error) {
  const float difference = scaled - Nearest<typename F::Element>(scaled);
  error = fmaf(difference * weight, difference, error);
}

// A candidate's error, in units of the plain scale.
QD_SHARED float Comparable(float error, float factor, float plain_factor) {
  const float ratio = plain_factor / factor;
  return error * (ratio * ratio);
}

}  // namespace quantd
