// The narrow number types, and their conversions in software. docs/formats.md is the contract.
#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "kernels/bits.h"

namespace quantd {

struct E4M3 {
  static constexpr std::string_view kName = "e4m3";
  static constexpr int kStoredBits = 8, kSignBit = 7, kMantissaBits = 3;
  static constexpr int kMinExponent = -6, kMaxExponent = 8;
  static constexpr float kLargest = 448;
  static constexpr uint32_t kLargestCode = 0x7E;
  static constexpr bool kHasInfinity = false;
};

struct E5M2 {
  static constexpr std::string_view kName = "e5m2";
  static constexpr int kStoredBits = 8, kSignBit = 7, kMantissaBits = 2;
  static constexpr int kMinExponent = -14, kMaxExponent = 15;
  static constexpr float kLargest = 57344;
  static constexpr uint32_t kLargestCode = 0x7B;
  static constexpr bool kHasInfinity = true;
};

struct E2M3 {
  static constexpr std::string_view kName = "e2m3";
  static constexpr int kStoredBits = 8, kSignBit = 5, kMantissaBits = 3;
  static constexpr int kMinExponent = 0, kMaxExponent = 2;
  static constexpr float kLargest = 7.5;
  static constexpr uint32_t kLargestCode = 0x1F;
  static constexpr bool kHasInfinity = false;
};

struct E3M2 {
  static constexpr std::string_view kName = "e3m2";
  static constexpr int kStoredBits = 8, kSignBit = 5, kMantissaBits = 2;
  static constexpr int kMinExponent = -2, kMaxExponent = 4;
  static constexpr float kLargest = 28;
  static constexpr uint32_t kLargestCode = 0x1F;
  static constexpr bool kHasInfinity = false;
};

struct E2M1 {
  static constexpr std::string_view kName = "e2m1";
  static constexpr int kStoredBits = 4, kSignBit = 3, kMantissaBits = 1;
  static constexpr int kMinExponent = 0, kMaxExponent = 2;
  static constexpr float kLargest = 6;
  static constexpr uint32_t kLargestCode = 7;
  static constexpr bool kHasInfinity = false;
};

// The integers of kBits bits, stored with 2^(kBits - 1) added: for four bits, -8 to 7 with 8 added.
template <int kBits>
struct Integer {
  static constexpr char kLetters[] = {'i', 'n', 't', '0' + kBits};
  static constexpr std::string_view kName{kLetters, sizeof(kLetters)};
  static constexpr int kStoredBits = kBits, kSignBit = kBits - 1, kMantissaBits = kBits - 1;
  static constexpr uint32_t kMask = (1U << kBits) - 1;
  static constexpr float kLeast = -(1 << kSignBit), kLargest = -kLeast - 1;
  // Adding it rounds to an integer, and leaves the code in the low bits.
  static constexpr float kRounder = 0x1p23F - kLeast;

  // The nearest of them to `x`, plus kRounder.
  static QD_SHARED float Rounded(float x) { return fminf(fmaxf(x, kLeast), kLargest) + kRounder; }
};

template <class E>
inline constexpr bool kIsInteger = std::is_same_v<E, Integer<E::kStoredBits>>;

template <class E>
concept IntegerElement = kIsInteger<E>;

// Whether a code can begin in one byte and end in the next.
template <class E>
inline constexpr bool kStraddles = 8 % E::kStoredBits != 0;

inline constexpr uint32_t kE4m3Nan = 0x7F;

// The F32 bits of E's smallest normal number.
template <class E>
inline constexpr uint32_t kMinNormalBits = static_cast<uint32_t>(E::kMinExponent + 127) << 23;

// The mantissa bits that an F32 has and E lacks.
template <class E>
inline constexpr int kDroppedBits = 23 - E::kMantissaBits;

// The F32 bits of the power of two that begins the binade of `magnitude`. E's subnormals count as
// part of its first binade, whose spacing they have.
template <class E>
QD_SHARED uint32_t Binade(float magnitude) {
  return Max(BitsOf(magnitude) & kInfinityBits, kMinNormalBits<E>);
}

// The nearest code to `x`, ties to even, saturating. Adding a number whose last place is E's
// spacing makes the adder round, and leaves the count of steps in the low bits.
template <class E>
QD_SHARED uint32_t Encode(float x) {
  const float magnitude = Min(E::kLargest, fabsf(x));
  const uint32_t binade = Binade<E>(magnitude);
  const uint32_t steps = BitsOf(magnitude + FloatFrom(binade + (kDroppedBits<E> << 23))) & 0xFF;
  const uint32_t code = steps + ((binade - kMinNormalBits<E>) >> kDroppedBits<E>);
  return code | (BitsOf(x) >> 31 << E::kSignBit);
}

// The value that Encode gives to a magnitude.
template <class E>
QD_SHARED float RoundMagnitude(float magnitude) {
  magnitude = Min(E::kLargest, magnitude);
  const float rounder = FloatFrom(Binade<E>(magnitude) + (kDroppedBits<E> << 23));
  return (magnitude + rounder) - rounder;
}

// One of the two codes around `x`. The outer one is taken when the top 24 bits of `random`, as a
// fraction, are less than the share of the gap that `x` has crossed.
template <class E>
QD_SHARED uint32_t EncodeStochastic(float x, uint32_t random) {
  const float magnitude = Min(E::kLargest, fabsf(x));
  const uint32_t binade = Binade<E>(magnitude);
  const int exponent = static_cast<int>(binade >> 23) - 127;
  const float steps = magnitude * PowerOfTwo(E::kMantissaBits - exponent);
  const auto whole = static_cast<uint32_t>(steps);
  const bool up = static_cast<float>(random >> 8) * 0x1p-24F < steps - static_cast<float>(whole);
  const uint32_t code = whole + (up ? 1 : 0) + ((binade - kMinNormalBits<E>) >> kDroppedBits<E>);
  return code | (BitsOf(x) >> 31 << E::kSignBit);
}

// The value of `code`. Bits above the sign are ignored.
template <class E>
QD_SHARED float Decode(uint32_t code) {
  const uint32_t magnitude = code & ((1U << E::kSignBit) - 1);
  uint32_t bits = (magnitude << kDroppedBits<E>)+kMinNormalBits<E> - (1U << 23);
  if (magnitude < (1U << E::kMantissaBits)) {
    bits = BitsOf(static_cast<float>(magnitude) * PowerOfTwo(E::kMinExponent - E::kMantissaBits));
  }
  if (magnitude > E::kLargestCode) {
    bits = E::kHasInfinity && magnitude == E::kLargestCode + 1 ? kInfinityBits : kQuietNanBits;
  }
  return FloatFrom(bits | (code >> E::kSignBit << 31));
}

template <IntegerElement E>
QD_SHARED uint32_t Encode(float x) {
  return BitsOf(E::Rounded(x)) & E::kMask;
}

template <IntegerElement E>
QD_SHARED uint32_t EncodeStochastic(float x, uint32_t random) {
  const float magnitude = fabsf(fminf(fmaxf(x, E::kLeast), E::kLargest)), whole = floorf(magnitude);
  const bool up = static_cast<float>(random >> 8) * 0x1p-24F < magnitude - whole;
  return Encode<E>(copysignf(whole + (up ? 1.0F : 0.0F), x));
}

template <IntegerElement E>
QD_SHARED float Decode(uint32_t code) {
  return FloatFrom(BitsOf(0x1p23F) | (code & E::kMask)) - E::kRounder;
}

}  // namespace quantd
