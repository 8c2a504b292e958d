// The vector steps of the CPU back end, compiled for each instruction set and chosen at run time.
//
// They work on spans: pieces of a row, widened to F32, that stay in the L1 cache between steps.
#pragma once

#include <array>
#include <cstdint>
#include <tuple>

#include "kernels/element.h"
#include "kernels/format.h"
#include "kernels/task.h"

namespace quantd::cpu {

inline constexpr int64_t kSpan = 2048;
inline constexpr int64_t kSpanChunks = kSpan / kChunk;
// A span is padded to a multiple of this, so that the steps need no remainder loops.
inline constexpr int64_t kSpanStep = 32;

enum class Scaling : uint8_t { kMultiply, kMultiplyTiesAway, kMultiplyPlusZero, kDivide };

// In both steps, each run of `region` elements has one entry of `factors`.
template <class E>
struct ElementSteps {
  void (*encode)(const float* values, int64_t count, const float* factors, int64_t region,
                 Scaling scaling, uint8_t* codes);
  void (*decode)(const uint8_t* codes, int64_t count, const float* factors, int64_t region,
                 bool positive_zero, float* values);
};

struct Steps {
  const char* instruction_set;
  // These two take any count and alignment. `widen` pads with zeros.
  void (*widen)(DType dtype, const uint8_t* from, int64_t count, float* values);
  void (*narrow)(const float* values, int64_t count, DType dtype, uint8_t* to);
  // The F32 bits of the largest magnitude in each run of `region` elements.
  void (*amax)(const float* values, int64_t count, int64_t region, uint32_t* amaxes);
  // TwoLevelScale::Search for each of `blocks`. The buffers must have room for a whole span.
  void (*search)(const float* values, int64_t blocks, const ScaleContext& context,
                 int32_t* scale_codes);
  // IntegerScale::Error of each chunk, under each candidate. For candidate n and chunk i, the
  // factor and the error are at n * kSpanChunks + i. `largest` is the element type's.
  void (*integer_errors)(const float* values, int64_t chunks, float largest, const float* factors,
                         float* errors);
  // Adds to the sums and the worst difference of `result`.
  void (*compare)(const float* values, const float* restored, int64_t count, TaskResult& result);
  std::tuple<ElementSteps<E4M3>, ElementSteps<E5M2>, ElementSteps<E2M3>, ElementSteps<E3M2>,
             ElementSteps<E2M1>, ElementSteps<Integer<3>>, ElementSteps<Integer<4>>,
             ElementSteps<Integer<5>>, ElementSteps<Integer<6>>, ElementSteps<Integer<8>>>
      elements;

  template <class E>
  const ElementSteps<E>& Of() const {
    return std::get<ElementSteps<E>>(elements);
  }
};

enum class InstructionSet : uint8_t { kBaseline, kAvx2, kAvx512 };

// The best that this CPU has.
InstructionSet BestInstructionSet();
// For tests: nothing better is used from now on.
void LimitInstructionSet(InstructionSet most);
const Steps& BestSteps();

}  // namespace quantd::cpu
