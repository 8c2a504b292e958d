// Encodes a chunk, the 16 adjacent values that are the unit of every quantize kernel.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/bits.h"
#include "kernels/element.h"
#include "kernels/philox.h"

namespace quantd {

inline constexpr int kChunk = 16;

struct ChunkValues {
  float at[kChunk];
};

// A chunk's codes as they are stored: the first in the lowest bits, with no gaps.
template <class E>
struct ChunkCodes {
  static constexpr int kBytes = kChunk * E::kStoredBits / 8, kWords = CeilDiv(kBytes, 4);
  uint32_t word[kWords];

  // Adds `count` codes from number `first` on. They must fit in a word.
  QD_SHARED void Put(int first, uint32_t codes, int count = 1) {
    const int at = first * E::kStoredBits / 32, shift = first * E::kStoredBits % 32;
    word[at] |= codes << shift;
    if (kStraddles<E> && shift + count * E::kStoredBits > 32) word[at + 1] |= codes >> (32 - shift);
  }
};

// Code number `index` of those at `bytes`.
template <class E>
QD_SHARED uint32_t CodeAt(const uint8_t* bytes, int64_t index) {
  const int64_t first = index * E::kStoredBits, last = first + E::kStoredBits - 1;
  return (bytes[first / 8] | uint32_t{bytes[last / 8]} << 8) >> (first % 8) &
         ((1U << E::kStoredBits) - 1);
}

// Four integer codes. The rounders' bits are taken away once, from the sum.
template <class E>
QD_SHARED uint32_t PackIntegers(const float* values) {
  uint32_t codes = 0, rounders = 0;
  QD_UNROLL
  for (int i = 3; i >= 0; --i) {
    codes = (codes << E::kStoredBits) + BitsOf(E::Rounded(values[i]));
    rounders = (rounders << E::kStoredBits) + BitsOf(0x1p23F);
  }
  return codes - rounders;
}

// Eight E2M1 codes. The code is a concave, piecewise linear function of the magnitude t, and so
// the least of its pieces: 2t, t + 2, t/2 + 4 and 7. Adding 2^23 rounds each, ties to even.
QD_SHARED uint32_t PackE2m1(const float* values) {
  constexpr float kRounder = 0x1p23F;
  constexpr uint32_t kRounderBits = 0x4B000000;
  uint32_t codes = 0;
  uint32_t tops = 0;
  QD_UNROLL
  for (int i = 7; i >= 0; --i) {
    const float t = fabsf(values[i]);
    const uint32_t code = Min3(BitsOf(fmaf(t, 2, kRounder)), BitsOf(t + (kRounder + 2)),
                               BitsOf(fmaf(t, 0.5F, kRounder + 4)));
    codes = codes * 16 + Min(code, kRounderBits + 7);
    tops = (tops << 4) | (BitsOf(values[i]) >> 28);
  }
  return (codes - kRounderBits * 0x11111111U) | (tops & 0x88888888U);
}

// Rounds to nearest even with no conversion instruction.
template <class E>
QD_SHARED ChunkCodes<E> PackInSoftware(const ChunkValues& values) {
  if constexpr (std::is_same_v<E, E2M1>) {
    return {PackE2m1(values.at), PackE2m1(values.at + 8)};
  } else if constexpr (kIsInteger<E>) {
    ChunkCodes<E> codes{};
    QD_UNROLL
    for (int i = 0; i < kChunk; i += 4) codes.Put(i, PackIntegers<E>(values.at + i), 4);
    return codes;
  } else {
    ChunkCodes<E> codes{};
    QD_UNROLL
    for (int i = 0; i < kChunk; ++i) codes.Put(i, Encode<E>(values.at[i]));
    return codes;
  }
}

// Where a chunk's values lie in the whole source tensor, in row-major order.
struct ElementIndices {
  uint64_t first;
  uint64_t stride;
};

template <class E>
QD_SHARED ChunkCodes<E> PackStochastic(const ChunkValues& values, uint64_t seed,
                                       ElementIndices indices) {
  ElementRandomness random(seed);
  ChunkCodes<E> codes{};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int i = 0; i < kChunk; ++i) {
    const uint32_t bits = random.At(indices.first + i * indices.stride);
    codes.Put(i, EncodeStochastic<E>(values.at[i], bits));
  }
  return codes;
}

// The training rule's stochastic rounding, for which one call of Philox serves a chunk. A word has
// 12 bits for each of four elements. They overlap, but no two elements share one of their top 8.
struct ChunkRandomness {
  static constexpr int kBits = 12;
  PhiloxWords words;

  // `first` is the index of the chunk's first element in the whole source tensor.
  QD_SHARED ChunkRandomness(uint64_t seed, uint64_t first, bool transposed)
      : words(Philox(seed, first | (transposed ? uint64_t{1} << 63 : 0))) {}

  // Those of elements 2n and 2n + 1, in the two halves.
  QD_SHARED uint32_t Pair(int n) const {
    const uint32_t word = n < 4 ? (n < 2 ? words.x : words.y) : (n < 6 ? words.z : words.w);
    return (n % 2 == 0 ? word : word >> 8 | word << 24) & 0x0FFF0FFF;
  }
};

// Places each magnitude between its two codes in steps of 2^-12, adds its random bits, and drops
// the fraction. The pieces are those of PackE2m1.
QD_SHARED ChunkCodes<E2M1> PackDithered(const ChunkValues& values, const ChunkRandomness& random) {
  constexpr float kRounder = 1 << (23 - ChunkRandomness::kBits);
  ChunkCodes<E2M1> codes{};
  QD_UNROLL
  for (int i = 0; i < kChunk; ++i) {
    const float t = Min(E2M1::kLargest, fabsf(values.at[i]));
    const uint32_t place =
        Min3(BitsOf(2 * t + kRounder), BitsOf(t + (kRounder + 2)), BitsOf(t / 2 + (kRounder + 4)));
    const uint32_t sum = place + (random.Pair(i / 2) >> (i % 2 * 16) & 0xFFFF);
    const uint32_t code = (sum >> ChunkRandomness::kBits & 7) | (BitsOf(values.at[i]) >> 31 << 3);
    codes.word[i / 8] |= code << (i % 8 * 4);
  }
  return codes;
}

// Turns a tie into the next F32 away from zero, and moves nothing else across a tie.
QD_SHARED float BreakTieAway(float x) { return FloatFrom(BitsOf(x) | 1); }

}  // namespace quantd
