#include "kernels/cpu/simd.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#define HWY_HEADER_ONLY
// Three builds are enough: AVX-512, AVX2, and the baseline.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd.cc"
#include "hwy/foreach_target.h"
// This must follow foreach_target.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, kChunk> kF;
constexpr hn::Rebind<int32_t, decltype(kF)> kI;
constexpr hn::Rebind<uint32_t, decltype(kF)> kU;
constexpr hn::Rebind<uint16_t, decltype(kF)> kU16;
constexpr hn::Rebind<uint8_t, decltype(kF)> kU8;
constexpr hn::Rebind<hwy::float16_t, decltype(kF)> kF16;
constexpr int64_t kLanes = hn::MaxLanes(kF);
using Floats = hn::Vec<decltype(kF)>;
using Ints = hn::Vec<decltype(kI)>;

HWY_INLINE Ints Bits(Floats x) { return hn::BitCast(kI, x); }
HWY_INLINE Floats AsFloats(Ints x) { return hn::BitCast(kF, x); }
HWY_INLINE Ints Int(uint32_t x) { return hn::Set(kI, static_cast<int32_t>(x)); }

// Loads through bytes, which may have any alignment.
template <class D>
HWY_INLINE auto LoadBytes(D d, const uint8_t* from) {
  return hn::BitCast(d, hn::LoadU(hn::Repartition<uint8_t, D>(), from));
}

template <class V>
HWY_INLINE void StoreBytes(V v, uint8_t* to) {
  const hn::Repartition<uint8_t, hn::DFromV<V>> bytes;
  hn::StoreU(hn::BitCast(bytes, v), bytes, to);
}

void WidenWhole(DType dtype, const uint8_t* from, int64_t count, float* values) {
  if (dtype == DType::kF32) {
    std::memcpy(values, from, count * sizeof(float));
  } else if (dtype == DType::kF16) {
    for (int64_t i = 0; i < count; i += kLanes) {
      Floats x = hn::PromoteTo(kF, LoadBytes(kF16, from + 2 * i));
      // With no F16 instruction, Highway reads infinity and NaN as numbers from 2^16 up.
      if (HWY_TARGET > HWY_AVX2)
        x = hn::IfThenElse(hn::Abs(x) >= hn::Set(kF, 65536), hn::Or(x, hn::Inf(kF)), x);
      hn::Store(x, kF, values + i);
    }
  } else {
    for (int64_t i = 0; i < count; i += kLanes) {
      hn::Store(AsFloats(hn::ShiftLeft<16>(hn::PromoteTo(kI, LoadBytes(kU16, from + 2 * i)))), kF,
                values + i);
    }
  }
}

void Widen(DType dtype, const uint8_t* from, int64_t count, float* values) {
  const int64_t whole = count / kSpanStep * kSpanStep;
  WidenWhole(dtype, from, whole, values);
  if (whole == count) return;
  uint8_t tail[kSpanStep * sizeof(float)] = {};
  std::memcpy(tail, from + whole * SizeOf(dtype), (count - whole) * SizeOf(dtype));
  WidenWhole(dtype, tail, kSpanStep, values + whole);
}

// Every NaN becomes the one that a GPU gives: all bits set but the sign.
void NarrowWhole(const float* values, int64_t count, DType dtype, uint8_t* to) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats x = hn::Load(kF, values + i);
    if (dtype == DType::kF32) {
      StoreBytes(hn::IfThenElse(hn::IsNaN(x), AsFloats(Int(kMagnitudeMask)), x), to + 4 * i);
    } else if (dtype == DType::kF16) {
      const auto half = hn::BitCast(kU16, hn::DemoteTo(kF16, x));
      StoreBytes(
          hn::IfThenElse(hn::DemoteMaskTo(kU16, kF, hn::IsNaN(x)), hn::Set(kU16, 0x7FFF), half),
          to + 2 * i);
    } else {
      const Ints rounded = Bits(x) + Int(0x7FFF) + (hn::ShiftRight<16>(Bits(x)) & Int(1));
      const Ints kept =
          Bits(hn::IfThenElse(hn::IsNaN(x), AsFloats(Int(kMagnitudeMask)), AsFloats(rounded)));
      StoreBytes(hn::DemoteTo(hn::RebindToSigned<decltype(kU16)>(), hn::ShiftRight<16>(kept)),
                 to + 2 * i);
    }
  }
}

void Narrow(const float* values, int64_t count, DType dtype, uint8_t* to) {
  const int64_t whole = count / kSpanStep * kSpanStep;
  NarrowWhole(values, whole, dtype, to);
  if (whole == count) return;
  uint8_t tail[kSpanStep * sizeof(float)];
  NarrowWhole(values + whole, kSpanStep, dtype, tail);
  std::memcpy(to + whole * SizeOf(dtype), tail, (count - whole) * SizeOf(dtype));
}

HWY_INLINE void AmaxOfRegions(const float* values, int64_t count, int64_t region,
                              uint32_t* amaxes) {
  for (int64_t start = 0; start < count; start += region) {
    Ints most = hn::Zero(kI);
    const int64_t length = region <= kSpanStep ? region : std::min(region, count - start);
    for (int64_t i = 0; i < length; i += kLanes)
      most = hn::Max(most, Bits(hn::Abs(hn::Load(kF, values + start + i))));
    *amaxes++ = hn::ReduceMax(kI, most);
  }
}

void Amax(const float* values, int64_t count, int64_t region, uint32_t* amaxes) {
  // Constant sizes unroll the short regions.
  if (region == 16) return AmaxOfRegions(values, count, 16, amaxes);
  if (region == 32) return AmaxOfRegions(values, count, 32, amaxes);
  AmaxOfRegions(values, count, region, amaxes);
}

template <class E>
HWY_INLINE Ints BinadeOf(Floats magnitude) {
  return hn::Max(Bits(magnitude) & Int(kInfinityBits), Int(kMinNormalBits<E>));
}

// As quantd::Encode. The code is the low byte of each lane.
template <class E>
HWY_INLINE Ints EncodeLanes(Floats x) {
  const Floats magnitude = hn::Min(hn::Abs(x), hn::Set(kF, E::kLargest));
  const Ints binade = BinadeOf<E>(magnitude);
  // The binade's first code rides in the rounder's low bits. It is even, so ties are unchanged.
  const Ints rounder = binade + hn::ShiftRight<kDroppedBits<E>>(binade) +
                       Int((kDroppedBits<E> << 23) - (kMinNormalBits<E> >> kDroppedBits<E>));
  const Ints sign = hn::ShiftRight<31 - E::kSignBit>(Bits(x)) & Int(1 << E::kSignBit);
  return Bits(magnitude + AsFloats(rounder)) | sign;
}

// The nearest integer from -largest - 1 to `largest`, plus 2^23 and largest + 1.
HWY_INLINE Floats RoundedToInteger(Floats x, float largest) {
  return hn::Clamp(x, hn::Set(kF, -largest - 1), hn::Set(kF, largest)) +
         hn::Set(kF, 0x1p23F + largest + 1);
}

template <IntegerElement E>
HWY_INLINE Ints EncodeLanes(Floats x) {
  return Bits(RoundedToInteger(x, E::kLargest)) & Int(E::kMask);
}

// A word with `low` bits set in each of its runs of `period`.
constexpr uint64_t Runs(int period, int low) {
  uint64_t mask = 0;
  for (int at = 0; at < 64; at += period) mask |= ((uint64_t{1} << low) - 1) << at;
  return mask;
}

// Closes the gaps between codes that have a byte each, eight at a time.
template <int kBits>
HWY_INLINE void Squeeze(const uint8_t* loose, int64_t count, uint8_t* codes) {
  for (int64_t i = 0; i < count; i += 8) {
    uint64_t word = 0;
    std::memcpy(&word, loose + i, 8);
    word = (word & Runs(16, 8)) | (word & ~Runs(16, 8)) >> (8 - kBits);
    word = (word & Runs(32, 16)) | (word & ~Runs(32, 16)) >> (16 - 2 * kBits);
    word = (word & Runs(64, 32)) | (word & ~Runs(64, 32)) >> (32 - 4 * kBits);
    // The next codes replace what lies past these.
    i + 16 < count ? std::memcpy(codes + i / 8 * kBits, &word, 8)
                   : std::memcpy(codes + i / 8 * kBits, &word, kBits);
  }
}

template <int kBits>
HWY_INLINE void Loosen(const uint8_t* codes, int64_t count, uint8_t* loose) {
  for (int64_t i = 0; i < count; i += 8) {
    uint64_t word = 0;
    i + 16 < count ? std::memcpy(&word, codes + i / 8 * kBits, 8)
                   : std::memcpy(&word, codes + i / 8 * kBits, kBits);
    word = (word & Runs(64, 4 * kBits)) | (word >> 4 * kBits & Runs(64, 4 * kBits)) << 32;
    word = (word & Runs(32, 2 * kBits)) | (word >> 2 * kBits & Runs(32, 2 * kBits)) << 16;
    word = (word & Runs(16, kBits)) | (word >> kBits & Runs(16, kBits)) << 8;
    std::memcpy(loose + i, &word, 8);
  }
}

template <class E, Scaling kScaling>
HWY_INLINE void EncodeAs(const float* values, int64_t count, const float* factors, int64_t region,
                         uint8_t* codes) {
  const int shift = std::countr_zero(static_cast<uint64_t>(region));
  const auto encode = [&](int64_t i) HWY_ATTR {
    const Floats x = hn::Load(kF, values + i);
    const Floats factor = hn::Set(kF, factors[i >> shift]);
    Floats scaled = kScaling == Scaling::kDivide ? x / factor : x * factor;
    if (kScaling == Scaling::kMultiplyTiesAway) scaled = AsFloats(Bits(scaled) | Int(1));
    if (kScaling == Scaling::kMultiplyPlusZero)
      scaled = hn::IfThenZeroElse(scaled == hn::Zero(kF), scaled);
    return EncodeLanes<E>(scaled) & Int(0xFF);
  };
  const hn::Repartition<int16_t, decltype(kF)> shorts;
  const hn::Rebind<uint8_t, decltype(shorts)> bytes;
  uint8_t loose[kStraddles<E> ? kSpan : 1];
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    const auto pairs = hn::OrderedDemote2To(shorts, encode(i), encode(i + kLanes));
    if constexpr (E::kStoredBits != 4) {
      hn::StoreU(hn::DemoteTo(bytes, pairs), bytes, (kStraddles<E> ? loose : codes) + i);
    } else {
      const auto words = hn::BitCast(kU, pairs);
      hn::StoreU(hn::TruncateTo(kU8, words | hn::ShiftRight<12>(words)), kU8, codes + i / 2);
    }
  }
  if constexpr (kStraddles<E>) Squeeze<E::kStoredBits>(loose, count, codes);
}

template <class E>
void EncodeSpan(const float* values, int64_t count, const float* factors, int64_t region,
                Scaling scaling, uint8_t* codes) {
  if (kIsInteger<E> || scaling == Scaling::kMultiply)
    return EncodeAs<E, Scaling::kMultiply>(values, count, factors, region, codes);
  if (scaling == Scaling::kDivide)
    return EncodeAs<E, Scaling::kDivide>(values, count, factors, region, codes);
  if (scaling == Scaling::kMultiplyPlusZero)
    return EncodeAs<E, Scaling::kMultiplyPlusZero>(values, count, factors, region, codes);
  EncodeAs<E, Scaling::kMultiplyTiesAway>(values, count, factors, region, codes);
}

// As quantd::Decode. It forms no F32 subnormal, which some CPUs take a hundred cycles over.
template <class E>
HWY_INLINE Floats DecodeLanes(Ints codes) {
  const Ints magnitude = codes & Int((1 << E::kSignBit) - 1);
  const Floats small =
      hn::ConvertTo(kF, magnitude) * hn::Set(kF, PowerOfTwo(E::kMinExponent - E::kMantissaBits));
  Ints bits = hn::ShiftLeft<kDroppedBits<E>>(magnitude) + Int(kMinNormalBits<E> - (1 << 23));
  bits = hn::IfThenElse(magnitude < Int(1 << E::kMantissaBits), Bits(small), bits);
  // All ones in the exponent: infinity if the mantissa is zero, else NaN.
  if (E::kSignBit == 7)
    bits = hn::IfThenElse(magnitude > Int(E::kLargestCode), bits | Int(kInfinityBits), bits);
  return AsFloats(bits | (hn::ShiftLeft<31 - E::kSignBit>(codes) & Int(~kMagnitudeMask)));
}

template <IntegerElement E>
HWY_INLINE Floats DecodeLanes(Ints codes) {
  return hn::ConvertTo(kF, (codes & Int(E::kMask)) - Int(1 << E::kSignBit));
}

template <class E>
void DecodeSpan(const uint8_t* codes, int64_t count, const float* factors, int64_t region,
                bool positive_zero, float* values) {
  const int shift = std::countr_zero(static_cast<uint64_t>(region));
  // Adding a negative zero changes nothing, and a positive one changes only a negative zero.
  const Floats zero = hn::Set(kF, positive_zero ? 0.0F : -0.0F);
  const auto store = [&](Ints lanes, int64_t i) HWY_ATTR {
    hn::Store(DecodeLanes<E>(lanes) * hn::Set(kF, factors[i >> shift]) + zero, kF, values + i);
  };
  uint8_t loose[kStraddles<E> ? kSpan : 1];
  if constexpr (kStraddles<E>) {
    Loosen<E::kStoredBits>(codes, count, loose);
    codes = loose;
  }
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    if constexpr (E::kStoredBits != 4) {
      store(hn::PromoteTo(kI, hn::LoadU(kU8, codes + i)), i);
      store(hn::PromoteTo(kI, hn::LoadU(kU8, codes + i + kLanes)), i + kLanes);
    } else {
      const Ints pairs = hn::PromoteTo(kI, hn::LoadU(kU8, codes + i / 2));
      store(hn::InterleaveWholeLower(kI, pairs, hn::ShiftRight<4>(pairs)), i);
      store(hn::InterleaveWholeUpper(kI, pairs, hn::ShiftRight<4>(pairs)), i + kLanes);
    }
  }
}

// A lane takes a block, so that each error is summed in the order that the format fixes.
void Search(const float* values, int64_t blocks, const ScaleContext& context,
            int32_t* scale_codes) {
  const Floats reciprocal = hn::Set(kF, context.global_reciprocal);
  for (int64_t first = 0; first < blocks; first += kLanes) {
    const Ints places = hn::ShiftLeft<4>(hn::Min(hn::Iota(kI, first), Int(blocks - 1)));
    Floats magnitudes[kChunk];
    for (int i = 0; i < kChunk; ++i)
      magnitudes[i] = hn::Abs(hn::GatherIndex(kF, values + i, places));
    const Ints start = hn::LoadN(kI, scale_codes + first, blocks - first);
    Ints best = start;
    Floats least = hn::Inf(kF);
    for (int n = 0; n <= TwoLevelScale::kSearchBelow + TwoLevelScale::kSearchAbove; ++n) {
      const Ints code = hn::Clamp(start + Int(TwoLevelScale::SearchOffset(n)),
                                  Int(context.least_code), Int(E4M3::kLargestCode));
      const Floats scale = DecodeLanes<E4M3>(code);
      const Floats factor = reciprocal / scale;
      Floats error = hn::Zero(kF);
      for (const Floats& magnitude : magnitudes) {
        const Floats scaled = hn::Min(magnitude * factor, hn::Set(kF, E2M1::kLargest));
        const Floats rounder = AsFloats(BinadeOf<E2M1>(scaled) + Int(kDroppedBits<E2M1> << 23));
        const Floats difference = magnitude * reciprocal - ((scaled + rounder) - rounder) * scale;
        error = error + difference * difference;
      }
      best = hn::IfThenElse(hn::RebindMask(kI, error < least), code, best);
      least = hn::IfThenElse(error < least, error, least);
    }
    hn::StoreN(best, kI, scale_codes + first, blocks - first);
  }
}

void IntegerErrors(const float* values, int64_t chunks, float largest, const float* factors,
                   float* errors) {
  for (int64_t first = 0; first < chunks; first += kLanes) {
    const Ints places = hn::ShiftLeft<4>(hn::Min(hn::Iota(kI, first), Int(chunks - 1)));
    Floats chunk[kChunk];
    for (int i = 0; i < kChunk; ++i) chunk[i] = hn::GatherIndex(kF, values + i, places);
    for (int64_t at = first; at < kIntegerCandidates * kSpanChunks; at += kSpanChunks) {
      const Floats factor = hn::LoadN(kF, factors + at, chunks - first);
      Floats error = hn::Zero(kF);
      for (const Floats& x : chunk) {
        const Floats difference = x * factor - (RoundedToInteger(x * factor, largest) -
                                                hn::Set(kF, 0x1p23F + largest + 1));
        error = error + difference * difference;
      }
      hn::StoreU(error, kF, errors + at);
    }
  }
}

void Compare(const float* values, const float* restored, int64_t count, TaskResult& result) {
  const hn::Repartition<double, decltype(kF)> doubles;
  const auto add_squares = [&](Floats x, auto sum) HWY_ATTR {
    const auto low = hn::PromoteLowerTo(doubles, x);
    const auto high = hn::PromoteUpperTo(doubles, x);
    return sum + hn::MulAdd(low, low, high * high);
  };
  auto signal = hn::Zero(doubles);
  auto noise = hn::Zero(doubles);
  Ints worst = Int(result.worst);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats x = hn::Load(kF, values + i);
    const Floats difference = x - hn::Load(kF, restored + i);
    signal = add_squares(x, signal);
    noise = add_squares(difference, noise);
    worst = hn::Max(worst, Bits(hn::Abs(difference)));
  }
  result.signal += hn::ReduceSum(doubles, signal);
  result.noise += hn::ReduceSum(doubles, noise);
  result.worst = hn::ReduceMax(kI, worst);
}

template <class E>
constexpr ElementSteps<E> kElement = {EncodeSpan<E>, DecodeSpan<E>};

}  // namespace

const Steps* GetSteps() {
  static const Steps steps = {hwy::TargetName(HWY_TARGET),
                              Widen,
                              Narrow,
                              Amax,
                              Search,
                              IntegerErrors,
                              Compare,
                              {kElement<E4M3>, kElement<E5M2>, kElement<E2M3>, kElement<E3M2>,
                               kElement<E2M1>, kElement<Integer<3>>, kElement<Integer<4>>,
                               kElement<Integer<5>>, kElement<Integer<6>>, kElement<Integer<8>>}};
  return &steps;
}

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quantd::cpu {

namespace {

std::atomic<InstructionSet> limit = InstructionSet::kAvx512;

}  // namespace

// Highway's own dispatch is in a shared library, which would bring a second libstdc++ into any
// process that loads libquantd_ops.so.
InstructionSet BestInstructionSet() {
  if (__builtin_cpu_supports("x86-64-v4")) return InstructionSet::kAvx512;
  return __builtin_cpu_supports("x86-64-v3") ? InstructionSet::kAvx2 : InstructionSet::kBaseline;
}

void LimitInstructionSet(InstructionSet most) { limit = most; }

const Steps& BestSteps() {
  const InstructionSet set = std::min(BestInstructionSet(), limit.load());
  if (set == InstructionSet::kAvx512) return *N_AVX3::GetSteps();
  return set == InstructionSet::kAvx2 ? *N_AVX2::GetSteps() : *HWY_STATIC_DISPATCH(GetSteps)();
}

}  // namespace quantd::cpu
#endif
