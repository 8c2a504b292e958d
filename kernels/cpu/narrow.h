// Arithmetic on a run of 16-bit numbers, rounded after each step: the vector of kernels/fused.h.
#pragma once

#include <cstring>
#include <vector>

#include "kernels/cpu/simd.h"

namespace quantd::cpu {

template <DType kType>
class Narrow {
 public:
  static constexpr int kLength = 256;

  // Those past `count` are zero.
  static Narrow Read(const uint8_t* from, int64_t count) {
    Narrow result;
    std::memset(result.bits_, 0, sizeof(bits_));
    std::memcpy(result.bits_, from, count * sizeof(uint16_t));
    result.Widen();
    return result;
  }

  void Write(uint8_t* to, int64_t count) const { std::memcpy(to, bits_, count * sizeof(uint16_t)); }

  template <class Function>
  static Narrow Of(const Function& element) {
    Narrow result;
    for (int i = 0; i < kLength; ++i) result.values_[i] = element(i);
    BestSteps().narrow(result.values_, kLength, kType, reinterpret_cast<uint8_t*>(result.bits_));
    result.Widen();
    return result;
  }

  float operator[](int i) const { return values_[i]; }
  Narrow operator*(const Narrow& other) const {
    return Of([&](int i) { return values_[i] * other[i]; });
  }
  Narrow operator+(const Narrow& other) const {
    return Of([&](int i) { return values_[i] + other[i]; });
  }
  Narrow AtMost(float x) const {
    return Of([&](int i) { return Min(values_[i], x); });
  }
  Narrow AtLeast(float x) const {
    return Of([&](int i) { return Max(values_[i], x); });
  }

  Narrow Silu() const { return LookUp(Table<quantd::Silu>()); }
  Narrow Sigmoid() const { return LookUp(Table<quantd::Sigmoid>()); }
  template <float (*kFunction)(float)>
  float Through(int i) const {
    return Table<kFunction>()[bits_[i]];
  }

 private:
  // The function of each value of the type.
  template <float (*kFunction)(float)>
  static const float* Table() {
    static const std::vector<float> table = [] {
      std::vector<float> values(1 << 16);
      Narrow run;
      for (int first = 0; first < std::ssize(values); first += kLength) {
        for (int i = 0; i < kLength; ++i) run.bits_[i] = first + i;
        run.Widen();
        for (int i = 0; i < kLength; ++i) values[first + i] = kFunction(run[i]);
      }
      return values;
    }();
    return table.data();
  }

  Narrow LookUp(const float* table) const {
    return Of([&](int i) { return table[bits_[i]]; });
  }

  void Widen() {
    BestSteps().widen(kType, reinterpret_cast<const uint8_t*>(bits_), kLength, values_);
  }

  alignas(64) float values_[kLength];
  uint16_t bits_[kLength];
};

}  // namespace quantd::cpu
