// The calibrated kernels, with a row in each lane of a vector.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/feedback.h"

namespace quantd::cpu {

// Rows from `first` on, side by side. Lanes past the task's last row repeat that row.
template <int kLanes>
class RowGroup {
 public:
  QD_SHARED RowGroup(const Task& task, DType dtype, int64_t first)
      : task_(task), dtype_(dtype), first_(first) {}

  // Returns whether a row holds a NaN or an infinity.
  template <class F>
  QD_SHARED bool Quantize() const {
    const ScaleContext context = ContextOf<F>(task_);
    // Each row's error so far, along each direction.
    float state[kMaxRank][kLanes] = {};
    bool nonfinite = false;
    for (int64_t column = 0; column < task_.columns; column += F::kRegionColumns) {
      Block<F> block;
      for (int i = 0; i < F::kRegionColumns; ++i) {
        Load(task_.values, dtype_, column + i, block.values[i]);
        const ColumnFactors& factors = FactorsOf(column + i);
#pragma omp simd
        for (int lane = 0; lane < kLanes; ++lane)
          block.targets[i][lane] = block.values[i][lane] - Dot(factors.target, state, lane);
      }
      ChooseScales(column, context, block);
      for (int i = 0; i < F::kRegionColumns; ++i) {
        const ColumnFactors& factors = FactorsOf(column + i);
#pragma omp simd
        for (int lane = 0; lane < kLanes; ++lane) {
          const float x = block.values[i][lane];
          const float element = Nearest<typename F::Element>(
              (x - Dot(factors.feedback, state, lane)) * block.factor[lane]);
          block.elements[i][lane] = element;
          Add(factors.direction, block.finite[lane] != 0 ? element * block.value[lane] - x : 0,
              state, lane);
        }
      }
      for (int lane = 0; lane < count(); ++lane) {
        Store(block, column, lane);
        nonfinite |= block.finite[lane] == 0;
      }
    }
    return nonfinite;
  }

  // As Op::kCompare, but the sums are those of the layer's outputs.
  QD_SHARED TaskResult Compare() const {
    float of_values[kMaxRank][kLanes] = {}, of_errors[kMaxRank][kLanes] = {};
    double signal[kLanes] = {}, noise[kLanes] = {};
    uint32_t worst[kLanes] = {};
    for (int64_t column = 0; column < task_.columns; ++column) {
      float values[kLanes], restored[kLanes];
      Load(task_.values, dtype_, column, values);
      Load(task_.rowwise.data, DType::kF32, column, restored);
      const ColumnFactors& factors = FactorsOf(column);
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        const float error = restored[lane] - values[lane];
        Add(factors.direction, values[lane], of_values, lane);
        Add(factors.direction, error, of_errors, lane);
        signal[lane] += Square(values[lane]) * factors.diagonal;
        noise[lane] += Square(error) * factors.diagonal;
        worst[lane] = Max(worst[lane], MagnitudeBits(error));
      }
    }
    TaskResult sums{};
    for (int lane = 0; lane < count(); ++lane) {
      for (int k = 0; k < kMaxRank; ++k)
        signal[lane] += Square(of_values[k][lane]), noise[lane] += Square(of_errors[k][lane]);
      const double weight = task_.RowWeight(first_ + lane);
      sums.signal += signal[lane] * weight, sums.noise += noise[lane] * weight;
      sums.worst = Max(sums.worst, worst[lane]);
    }
    return sums;
  }

 private:
  // The columns that share a scale.
  template <class F>
  struct Block {
    using Matrix = float[F::kRegionColumns][kLanes];
    // The targets are what would cancel the error so far, if no rounding followed.
    Matrix values, targets, elements;
    typename F::Scale::Stored stored[kLanes];
    // A value times `factor` is rounded to an element, which stands for itself times `value`.
    float factor[kLanes], value[kLanes];
    uint32_t finite[kLanes];
  };

  QD_SHARED int count() const {
    return static_cast<int>(Min<int64_t>(kLanes, task_.rows - first_));
  }

  QD_SHARED const ColumnFactors& FactorsOf(int64_t column) const {
    return reinterpret_cast<const ColumnFactors*>(task_.statistics.bytes)[column];
  }

  static QD_SHARED double Square(float x) { return double{x} * double{x}; }

  template <class Word>
  static QD_SHARED Word Read(const uint8_t* row, int64_t column) {
    Word word;
    memcpy(&word, row + column * sizeof(Word), sizeof(word));
    return word;
  }

  static QD_SHARED float WidenF16(uint32_t bits) {
    const uint32_t shifted = (bits & 0x7FFF) << 13;
    const uint32_t magnitude =
        (bits & 0x7C00) == 0x7C00 ? shifted | kInfinityBits : BitsOf(FloatFrom(shifted) * 0x1p112F);
    return FloatFrom(magnitude | (bits >> 15 << 31));
  }

  QD_SHARED void Load(const Plane& plane, DType dtype, int64_t column, float* to) const {
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint8_t* row = plane.At(first_ + Min(lane, count() - 1), 0);
      if (dtype == DType::kF32) {
        to[lane] = Read<float>(row, column);
      } else {
        const uint32_t bits = Read<uint16_t>(row, column);
        to[lane] = dtype == DType::kBf16 ? FloatFrom(bits << 16) : WidenF16(bits);
      }
    }
  }

  // In four sums, so that no multiply-add waits for the one before it.
  static QD_SHARED float Dot(const float* factors, const float (&state)[kMaxRank][kLanes],
                             int lane) {
    float a = 0, b = 0, c = 0, d = 0;
#pragma GCC unroll 64
    for (int k = 0; k < kMaxRank; k += 4) {
      a = fmaf(factors[k], state[k][lane], a);
      b = fmaf(factors[k + 1], state[k + 1][lane], b);
      c = fmaf(factors[k + 2], state[k + 2][lane], c);
      d = fmaf(factors[k + 3], state[k + 3][lane], d);
    }
    return (a + b) + (c + d);
  }

  static QD_SHARED void Add(const float* direction, float amount, float (&state)[kMaxRank][kLanes],
                            int lane) {
#pragma GCC unroll 64
    for (int k = 0; k < kMaxRank; ++k) state[k][lane] = fmaf(direction[k], amount, state[k][lane]);
  }

  // Takes the candidate that leaves the targets the least weighted error. Ties keep the earlier.
  template <class F>
  QD_SHARED void ChooseScales(int64_t column, const ScaleContext& context, Block<F>& block) const {
    using Scale = typename F::Scale;
    uint32_t amax[kLanes] = {};
    for (int i = 0; i < F::kRegionColumns; ++i) {
      for (int lane = 0; lane < kLanes; ++lane)
        amax[lane] = Max(amax[lane], MagnitudeBits(block.targets[i][lane]));
    }
    Scale plain[kLanes];
    float least[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      plain[lane] = Scale::For(amax[lane], context);
      block.finite[lane] = plain[lane].finite ? 1 : 0;
      block.stored[lane] = plain[lane].stored, block.factor[lane] = plain[lane].factor;
      least[lane] = FloatFrom(kInfinityBits);
    }
    for (int n = 0; n < kCandidates<F>; ++n) {
      typename Scale::Stored stored[kLanes];
      float factor[kLanes], error[kLanes] = {};
      for (int lane = 0; lane < kLanes; ++lane) {
        const Scale scale = Candidate<F>(plain[lane], amax[lane], context, n);
        stored[lane] = scale.stored, factor[lane] = scale.factor;
      }
      for (int i = 0; i < F::kRegionColumns; ++i) {
        const float weight = FactorsOf(column + i).weight;
#pragma omp simd
        for (int lane = 0; lane < kLanes; ++lane)
          AddError<F>(block.targets[i][lane] * factor[lane], weight, error[lane]);
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        const float comparable = Comparable(error[lane], factor[lane], plain[lane].factor);
        if (block.finite[lane] == 0 || !(comparable < least[lane])) continue;
        least[lane] = comparable;
        block.stored[lane] = stored[lane], block.factor[lane] = factor[lane];
      }
    }
    for (int lane = 0; lane < kLanes; ++lane)
      block.value[lane] = Scale::Value(block.stored[lane], context);
  }

  template <class F>
  QD_SHARED void Store(const Block<F>& block, int64_t column, int lane) const {
    using Element = typename F::Element;
    for (int first = 0; first < F::kRegionColumns; first += kChunk) {
      ChunkCodes<Element> codes{};
#pragma GCC unroll 16
      for (int i = 0; i < kChunk; ++i)
        codes.Put(i, CodeOf<Element>(block.elements[first + i][lane]));
      if (block.finite[lane] == 0) codes = {};
      memcpy(task_.rowwise.data.At(first_ + lane, ChunkOffset<F>((column + first) / kChunk)),
             &codes, codes.kBytes);
    }
    constexpr int64_t kBytes = sizeof(block.stored[0]);
    memcpy(task_.rowwise.scale.At(first_ + lane, column / F::kRegionColumns * kBytes),
           &block.stored[lane], kBytes);
  }

  const Task& task_;
  const DType dtype_;
  const int64_t first_;
};

}  // namespace quantd::cpu
