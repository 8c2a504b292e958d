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

// A chunk's codes in their stored order.
template <class E>
struct ChunkCodes {
  static constexpr int kPerWord = 32 / E::kStoredBits;
  static constexpr int kWords = kChunk / kPerWord;
  uint32_t word[kWords];
};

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
  } else {
    ChunkCodes<E> codes{};
    QD_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      codes.word[i / codes.kPerWord] |= Encode<E>(values.at[i])
                                        << (i % codes.kPerWord * E::kStoredBits);
    }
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
  constexpr int kPerWord = ChunkCodes<E>::kPerWord;
  ElementRandomness random(seed);
  ChunkCodes<E> codes{};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int i = 0; i < kChunk; ++i) {
    const uint32_t bits = random.At(indices.first + i * indices.stride);
    codes.word[i / kPerWord] |= EncodeStochastic<E>(values.at[i], bits)
                                << (i % kPerWord * E::kStoredBits);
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
