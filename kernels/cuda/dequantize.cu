// Dequantize, for every format. Writes are most of the traffic, so a thread's unit of work is one
// 16-byte store, and a warp's stores are adjacent.
#include "kernels/cuda/access.cuh"
#include "kernels/cuda/convert.cuh"
#include "kernels/cuda/entry.cuh"

namespace quantd::cuda {
namespace {

template <class F, DType kType>
struct Dequantize : BodyDefaults {
  using Element = typename F::Element;
  using Stored = typename F::Scale::Stored;
  static constexpr int kUnit = 16 / SizeOf(kType);
  static constexpr int kCodeBytes = kUnit * Element::kStoredBits / 8;
  static constexpr int kUnitsPerChunk = kChunk / kUnit;
  static constexpr int kHeld = 2;
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = 16;

  static constexpr int kChunkStep = kThreads / kUnitsPerChunk;

  static Grid Plan(const Task& task) { return GridOfChunks(task, 1, kChunkStep * kHeld); }

  struct Unit {
    uint8_t* to;
    int count;
    Vector codes;
    uint32_t scale;
  };

  template <bool kGeneral, bool kSwizzled>
  static __device__ __forceinline__ uint32_t FetchScale(const Task& task, const Grid& grid,
                                                        uint32_t index) {
    // Plain scales of regions along a row need no row number either.
    constexpr bool kNeedsRow =
        kGeneral || kSwizzled || F::kRegionRows > 1 || F::kRegionColumns == kWhole;
    const auto at = Position<kNeedsRow>::Nth(grid, index);
    const uint32_t row = F::kRegionRows == kWhole ? 0 : at.row / Max(F::kRegionRows, 1);
    const uint32_t column =
        F::kRegionColumns == kWhole ? 0 : at.chunk / Max(F::kRegionColumns / kChunk, 1);
    constexpr ScaleLayout kLean = kSwizzled ? ScaleLayout::kSwizzled : ScaleLayout::kPlain;
    const uint8_t* from =
        FindScale<F, kGeneral>(task.rowwise, kGeneral ? task.layout : kLean, row, column);
    if (kGeneral && NarrowsScales<F>(task.layout)) return BitsOf(WidenScale(*from));
    return Load<sizeof(Stored), kGeneral>(from).x;
  }

  // Codes of 3, 5 or 6 bits: two words that hold the unit's, and the bit at which they begin. A
  // lean task's groups are whole words.
  template <bool kGeneral>
  static __device__ __forceinline__ Vector FetchBits(const uint8_t* chunk, int part) {
    constexpr int kBits = kUnit * Element::kStoredBits;
    const uint8_t* from = chunk + part * kBits / 8;
    const uint32_t skew = kGeneral ? 0 : reinterpret_cast<uintptr_t>(from) % 4;
    const uint32_t first = 8 * skew + part * kBits % 8;
    if constexpr (kGeneral) {
      const Vector bytes = LoadSlowly(from, (first + kBits + 7) / 8);
      return {bytes.x, bytes.y, first};
    }
    return {LoadAligned<4>(from - skew).x,
            LoadAligned<4>(from - skew + (first + kBits > 32 ? 4 : 0)).x, first};
  }

  template <bool kGeneral, bool kSwizzled>
  static __device__ __forceinline__ Unit Fetch(const Task& task, const Grid& grid, uint32_t index,
                                               int part) {
    auto at = Position<kGeneral>::Nth(grid, index);
    Unit unit{task.values.At(at.row, (int64_t{at.chunk} * kUnitsPerChunk + part) * 16),
              kGeneral && F::kRagged ? Min(at.count - part * kUnit, kUnit) : Min(at.count, kUnit)};
    // Past the end, the lean form reads the last chunk again: a branch would hold up later loads.
    if (kGeneral && unit.count <= 0) return unit;
    if (!kGeneral) at.chunk = index = Min(index, grid.chunks - 1);
    const uint8_t* codes =
        task.rowwise.data.At(at.row, ChunkOffset<F>(at.chunk) + part * kCodeBytes);
    if constexpr (kStraddles<Element>) {
      unit.codes =
          FetchBits<kGeneral>(task.rowwise.data.At(at.row, ChunkOffset<F>(at.chunk)), part);
    } else if constexpr (F::kFbgemm && !kGeneral && kCodeBytes == 4) {
      const uint32_t skew = reinterpret_cast<uintptr_t>(codes) % 4;
      unit.codes = {LoadAligned<4>(codes - skew).x, LoadAligned<4>(codes + (-skew & 3)).x,
                    8 * skew};
    } else if constexpr (F::kFbgemm) {
      // These are unaligned. Each byte keeps a register, so that no load waits for another.
      const auto byte = [&](int i) { return i < kCodeBytes ? LoadAligned<1>(codes + i).x : 0; };
      unit.codes = {byte(0), byte(1), byte(2), byte(3)};
    } else {
      unit.codes = Load<kCodeBytes, kGeneral>(codes, unit.count * Element::kStoredBits / 8);
    }
    unit.scale = FetchScale<kGeneral, kSwizzled>(task, grid, index);
    return unit;
  }

  template <bool kGeneral>
  static __device__ __forceinline__ Vector Restore(Unit unit, const ScaleContext& context) {
    float scale = FloatFrom(unit.scale);
    if constexpr (sizeof(Stored) == 1) scale = F::Scale::Value(unit.scale, context);
    if (kHasGlobalScale<F> && !context.software && !context.global_divides)
      scale = DecodeFour<E4M3>(unit.scale).x * context.global;
    if constexpr (kStraddles<Element>) {
      const uint64_t bits = (uint64_t{unit.codes.y} << 32 | unit.codes.x) >> unit.codes.z;
      unit.codes.x = bits, unit.codes.y = bits >> 4 * Element::kStoredBits;
    } else if (F::kFbgemm && !kGeneral && kCodeBytes == 4) {
      unit.codes.x = __funnelshift_r(unit.codes.x, unit.codes.y, unit.codes.z);
    } else if (F::kFbgemm) {
      unit.codes.x += (unit.codes.y << 8) + (unit.codes.z << 16) + (unit.codes.w << 24);
    }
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

  template <bool kGeneral, bool kSwizzled = false>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    if constexpr (!kGeneral && !kSwizzled && sizeof(Stored) == 1 && !F::kFbgemm) {
      if (task.swizzled()) return Run<false, true>(task, grid, block);
    }
    const uint32_t first = block * (kChunkStep * kHeld) + threadIdx.x / kUnitsPerChunk;
    const int part = threadIdx.x % kUnitsPerChunk;
    ScaleContext context = kGeneral ? ContextOf<F>(task) : task.context;
    if (!kGeneral) context.software = context.global_divides = false;

    Unit units[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      units[i] = Fetch<kGeneral, kSwizzled>(task, grid, first + i * kChunkStep, part);
#pragma unroll
    for (const Unit& unit : units) {
      if (unit.count > 0)
        Store<16, kGeneral>(unit.to, Restore<kGeneral>(unit, context), unit.count * SizeOf(kType));
    }
  }
};

}  // namespace

KernelForm DequantizeForm(const Choice& choice) {
  KernelForm form;
  VisitFormat(choice.kernel.format, [&]<class F>(F) { form = FormFor<Dequantize, F>(choice); });
  return form;
}

}  // namespace quantd::cuda
