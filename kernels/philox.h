// Philox4x32-10 (Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3", 2011).
#pragma once

#include <cstdint>

#include "kernels/bits.h"

namespace quantd {

struct PhiloxWords {
  uint32_t x, y, z, w;
};

// The counter's upper 64 bits are zero.
QD_SHARED PhiloxWords Philox(uint64_t key, uint64_t counter) {
  PhiloxWords state{static_cast<uint32_t>(counter), static_cast<uint32_t>(counter >> 32), 0, 0};
  auto key_low = static_cast<uint32_t>(key);
  auto key_high = static_cast<uint32_t>(key >> 32);
  QD_UNROLL
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * state.x;
    const uint64_t second = uint64_t{0xCD9E8D57} * state.z;
    state = {static_cast<uint32_t>(second >> 32) ^ state.y ^ key_low, static_cast<uint32_t>(second),
             static_cast<uint32_t>(first >> 32) ^ state.w ^ key_high, static_cast<uint32_t>(first)};
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  return state;
}

// The random bits of each element of a tensor: word `index % 4` of counter `index / 4`.
class ElementRandomness {
 public:
  QD_SHARED explicit ElementRandomness(uint64_t seed) : seed_(seed) {}

  QD_SHARED uint32_t At(uint64_t index) {
    if (index / 4 != counter_) {
      counter_ = index / 4;
      words_ = Philox(seed_, counter_);
    }
    const bool odd = (index & 1) != 0;
    if ((index & 2) != 0) return odd ? words_.w : words_.z;
    return odd ? words_.y : words_.x;
  }

 private:
  uint64_t seed_;
  uint64_t counter_ = ~uint64_t{0};
  PhiloxWords words_{};
};

}  // namespace quantd
