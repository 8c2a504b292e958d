#include <cstring>

#include "kernels/cpu/tiles.h"

namespace quantd::cpu {
namespace {

// The span's codes, padded to a whole step: in place if they already lie so, else in `buffer`.
template <class F>
const uint8_t* GatherCodes(const uint8_t* from, int64_t count, uint8_t* buffer) {
  constexpr int64_t kBits = F::Element::kStoredBits;
  const int64_t padded = RoundUp(count, kSpanStep);
  if (F::kFbgemm) {
    for (int64_t i = 0; i < padded / 32; ++i)
      std::memcpy(buffer + i * 16, from + i * kInlineGroupBytes, 16);
    return buffer;
  }
  if (padded == count) return from;
  std::memset(buffer, 0, padded * kBits / 8);
  std::memcpy(buffer, from, count * kBits / 8);
  return buffer;
}

template <class F>
void DequantizeSpan(const Steps& steps, DType dtype, const Task& task, int64_t row, int64_t column,
                    int64_t count) {
  using Element = typename F::Element;
  constexpr int64_t kRegion = kSpanRegion<F>;
  const int64_t padded = RoundUp(count, kSpanStep);
  const int64_t region_row = F::kRegionRows == kWhole ? 0 : row / Max(F::kRegionRows, 1);
  const int64_t region_column = F::kRegionColumns == kWhole ? 0 : column / kRegion;
  const ScaleContext context = ContextOf<F>(task);
  float factors[kSpan / kRegion] = {};
  for (int64_t i = 0; i < CeilDiv(count, kRegion); ++i) {
    const uint8_t* from = ScaleAddress<F>(task.rowwise, task.layout, region_row, region_column + i);
    const bool narrow = NarrowsScales<F>(task.layout);
    typename F::Scale::Stored stored{};
    if (!narrow) std::memcpy(&stored, from, sizeof(stored));
    factors[i] = narrow ? WidenScale(*from) : F::Scale::Value(stored, context);
  }

  uint8_t buffer[kSpan];
  const uint8_t* codes =
      GatherCodes<F>(task.rowwise.data.At(row, ChunkOffset<F>(column / kChunk)), count, buffer);
  alignas(64) float values[kSpan];
  if (task.context.software) {
    for (int64_t i = 0; i < padded; ++i) {
      const uint32_t code = CodeAt<Element>(codes, i);
      values[i] = Decode<Element>(code) * factors[i / kRegion] + (F::kFbgemm ? 0.0F : -0.0F);
    }
  } else {
    steps.Of<Element>().decode(codes, padded, factors, kRegion, F::kFbgemm, values);
  }
  steps.narrow(values, count, dtype, task.values.At(row, column * SizeOf(dtype)));
}

}  // namespace

void DequantizeTile(const Steps& steps, const Kernel& kernel, const Task& task, const Tile& tile) {
  VisitFormat(kernel.format, [&]<class F>(F) {
    ForEachSpan(tile, [&](int64_t row, int64_t column, int64_t count) {
      DequantizeSpan<F>(steps, kernel.dtype, task, row, column, count);
    });
  });
}

}  // namespace quantd::cpu
