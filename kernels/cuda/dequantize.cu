// Dequantize, for every format. Writes are most of the traffic, so a thread's unit of work is one
// 16-byte store, and a warp's stores are adjacent.
#include <cuda_bf16.h>

#include "kernels/cuda/access.cuh"
#include "kernels/cuda/convert.cuh"
#include "kernels/cuda/entry.cuh"

namespace quantd::cuda {
namespace {

template <DType kType>
__device__ __forceinline__ uint32_t NarrowPair(float low, float high) {
  uint32_t pair;
  if constexpr (kType == DType::kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// `across` holds the units of a row.
template <class F, DType kType>
struct Dequantize : BodyDefaults {
  using Element = typename F::Element;
  using Stored = typename F::Scale::Stored;
  static constexpr int kUnit = 16 / SizeOf(kType);
  static constexpr int kCodeBytes = kUnit * Element::kStoredBits / 8;
  static constexpr int kUnitsPerChunk = kChunk / kUnit;
  static constexpr int kHeld = 2;
  static constexpr int kMinBlocks = 8;

  static Grid Plan(const Task& task) {
    Grid grid = GridOfUnits(task, kChunk);
    const int64_t across = CeilDiv<int64_t>(task.columns, kChunk);
    grid.across = Divisor::Of(across);
    grid.blocks = CeilDiv<int64_t>(task.rows * across * kUnitsPerChunk, kThreads * kHeld);
    return grid;
  }

  struct Unit {
    uint32_t row, chunk;
    int count;
    Vector codes;
    uint32_t scale;
  };

  static __device__ __forceinline__ Unit Fetch(const Task& task, const Grid& grid, uint32_t index,
                                               int part) {
    Unit unit{.row = grid.across.Divide(index)};
    unit.chunk = index - unit.row * grid.across.value;
    if constexpr (F::kRagged) {
      unit.count = Min(ElementsIn<kChunk>(grid, unit.row, unit.chunk) - part * kUnit, kUnit);
    } else {
      unit.count = unit.row < grid.rows ? kUnit : 0;
    }
    if (unit.count <= 0) return unit;
    const uint8_t* codes =
        task.rowwise.data.At(unit.row, ChunkOffset<F>(unit.chunk) + part * kCodeBytes);
    if constexpr (F::kFbgemm) {
#pragma unroll
      for (int i = 0; i < kCodeBytes; ++i) unit.codes.x |= __ldg(codes + i) << (8 * i);
    } else {
      unit.codes = Load<kCodeBytes>(codes, unit.count * Element::kStoredBits / 8);
    }
    const uint32_t row = F::kRegionRows == kWhole ? 0 : unit.row / Max(F::kRegionRows, 1);
    const uint32_t column =
        F::kRegionColumns == kWhole ? 0 : unit.chunk / Max(F::kRegionColumns / kChunk, 1);
    unit.scale = Load<sizeof(Stored)>(ScaleAddress<F>(task.rowwise, task.swizzled, row, column)).x;
    return unit;
  }

  static __device__ __forceinline__ Vector Restore(const Unit& unit, const ScaleContext& context) {
    float scale = FloatFrom(unit.scale);
    if constexpr (sizeof(Stored) == 1) scale = F::Scale::Value(unit.scale, context);
    const auto four = [&](uint32_t codes) {
      const float4 x =
          context.software ? DecodeFourInSoftware<Element>(codes) : DecodeFour<Element>(codes);
      // Adding a positive zero changes only a negative one.
      const auto times = [&](float q) { return F::kFbgemm ? fmaf(q, scale, 0) : q * scale; };
      return float4{times(x.x), times(x.y), times(x.z), times(x.w)};
    };
    const float4 low = four(unit.codes.x);
    if constexpr (kType == DType::kF32) {
      return {BitsOf(low.x), BitsOf(low.y), BitsOf(low.z), BitsOf(low.w)};
    } else {
      const float4 high = four(Element::kStoredBits == 4 ? unit.codes.x >> 16 : unit.codes.y);
      return {NarrowPair<kType>(low.x, low.y), NarrowPair<kType>(low.z, low.w),
              NarrowPair<kType>(high.x, high.y), NarrowPair<kType>(high.z, high.w)};
    }
  }

  template <bool kEveryOption>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    constexpr int kChunkStep = kThreads / kUnitsPerChunk;
    const uint32_t first = block * (kChunkStep * kHeld) + threadIdx.x / kUnitsPerChunk;
    const int part = threadIdx.x % kUnitsPerChunk;
    ScaleContext context = kEveryOption ? ContextOf<F>(task) : task.context;
    if (!kEveryOption) context.software = context.global_divides = false;

    Unit units[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) units[i] = Fetch(task, grid, first + i * kChunkStep, part);
#pragma unroll
    for (const Unit& unit : units) {
      uint8_t* to = task.values.At(unit.row, (int64_t{unit.chunk} * kUnitsPerChunk + part) * 16);
      Store<16>(to, Restore(unit, context), unit.count * SizeOf(kType));
    }
  }
};

}  // namespace

KernelEntry DequantizeEntry(const Kernel& kernel) {
  KernelEntry entry;
  VisitFormat(kernel.format, [&]<class F>(F) { entry = EntryFor<Dequantize, F>(kernel.dtype); });
  return entry;
}

}  // namespace quantd::cuda
