// The formats. Each is one type here and one entry in `Formats`; sizes, names, kernels, metric
// labels, benchmarks and tests follow from that.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include "kernels/element.h"
#include "kernels/nvfp4_scale.h"
#include "kernels/scale.h"

namespace quantd {

// The wide types that are quantized from and dequantized to.
enum class DType : uint8_t { kBf16, kF16, kF32 };

inline constexpr std::array kDTypes = {DType::kBf16, DType::kF16, DType::kF32};

constexpr int64_t SizeOf(DType dtype) { return dtype == DType::kF32 ? 4 : 2; }

// docs/formats.md gives the place of each scale.
enum class ScaleLayout : uint8_t { kPlain, kSwizzled, kColumnMajor, kPackedE8m0 };

inline constexpr std::array kScaleLayouts = {ScaleLayout::kPlain, ScaleLayout::kSwizzled,
                                             ScaleLayout::kColumnMajor, ScaleLayout::kPackedE8m0};

constexpr std::string_view NameOf(ScaleLayout layout) {
  return std::array{"plain", "swizzled", "column-major",
                    "packed-ue8m0"}[static_cast<size_t>(layout)];
}

// A region side that spans the tensor.
inline constexpr int kWhole = 0;

// The rules that a format takes, its default first, padded with Rule::kNone.
using Rules = std::array<Rule, 4>;

struct FormatDefaults {
  // The rows that share a scale. Each format gives the columns.
  static constexpr int kRegionRows = 1;
  // The rows that share an amax, though each of them stores the scale.
  static constexpr int kBlockRows = 1;
  static constexpr Rules kRules = {};
  // Takes any number of columns, and not only whole regions.
  static constexpr bool kRagged = false;
  // Has transposed kernels.
  static constexpr bool kTransposes = false;
  // Has kernels that compute a FusedOp first.
  static constexpr bool kFuses = false;
  // FBGEMM's conventions: a region's scale follows its codes, ties round away from zero, and a
  // negative zero decodes as positive.
  static constexpr bool kFbgemm = false;
};

template <int kRows, int kColumns>
struct Fp8Format : FormatDefaults {
  using Element = E4M3;
  using Scale = FloatScale;
  static constexpr int kRegionRows = kRows, kRegionColumns = kColumns;
  static constexpr bool kRagged = true;
};

template <class E>
struct MxFormat : FormatDefaults {
  using Element = E;
  using Scale = E8m0Scale<MxExponent<E>>;
  static constexpr int kRegionColumns = 32;
  static constexpr Rules kRules = E::kSignBit == 7
                                      ? Rules{Rule::kRceil, Rule::kFloor, Rule::kCeil, Rule::kEven}
                                      : Rules{Rule::kEven, Rule::kFloor, Rule::kCeil, Rule::kRceil};
};

struct Fp8Tensor : Fp8Format<kWhole, kWhole> {
  static constexpr std::string_view kName = "fp8-tensor";
  static constexpr bool kTransposes = true;
};

struct Fp8Row : Fp8Format<1, kWhole> {
  static constexpr std::string_view kName = "fp8-row";
  static constexpr bool kFuses = true;
};

struct Fp8Group : Fp8Format<1, 128> {
  static constexpr std::string_view kName = "fp8-group";
  static constexpr bool kTransposes = true, kFuses = true;
};

struct Fp8Block : Fp8Format<128, 128> {
  static constexpr std::string_view kName = "fp8-block";
};

struct MxFp8 : MxFormat<E4M3> {
  static constexpr std::string_view kName = "mxfp8";
  static constexpr bool kTransposes = true, kFuses = true;
};

struct MxFp8E5m2 : MxFormat<E5M2> {
  static constexpr std::string_view kName = "mxfp8-e5m2";
  static constexpr bool kTransposes = true;
};

struct MxFp6E2m3 : MxFormat<E2M3> {
  static constexpr std::string_view kName = "mxfp6-e2m3";
};

struct MxFp6E3m2 : MxFormat<E3M2> {
  static constexpr std::string_view kName = "mxfp6-e3m2";
};

struct MxFp4 : MxFormat<E2M1> {
  static constexpr std::string_view kName = "mxfp4";
  static constexpr bool kTransposes = true, kFuses = true;
};

struct NvFp4 : FormatDefaults {
  static constexpr std::string_view kName = "nvfp4";
  using Element = E2M1;
  using Scale = TwoLevelScale;
  static constexpr int kRegionColumns = 16;
  static constexpr Rules kRules = {Rule::kAmax, Rule::kSearch, Rule::kSubnormal, Rule::kTraining};
  static constexpr bool kTransposes = true, kFuses = true;
};

// nvfp4 under its last rule, whose arithmetic has kernels of its own.
struct NvFp4Training : NvFp4 {
  using Scale = TrainingScale;
  static constexpr Rules kRules = {Rule::kTraining};
};

// Its buffers are nvfp4's. Square blocks make the transposed copy hold the same values.
struct NvFp4Square : NvFp4Training {
  static constexpr std::string_view kName = "nvfp4-16x16";
  static constexpr int kBlockRows = 16;
  static constexpr bool kFuses = false;
};

struct Mx4 : FormatDefaults {
  static constexpr std::string_view kName = "mx4";
  using Element = E2M1;
  using Scale = E8m0Scale<Mx4Exponent>;
  static constexpr int kRegionColumns = 32;
  static constexpr Rules kRules = {Rule::kEven, Rule::kFloor, Rule::kCeil, Rule::kNearest};
  static constexpr bool kRagged = true, kFbgemm = true;
};

// "int4" has groups of 128, and "int4-32" of 32.
template <int kBits, int kColumns>
struct IntegerFormat : FormatDefaults {
  static constexpr char kLetters[] = {
      'i', 'n', 't', '0' + kBits, '-', '0' + kColumns / 10, '0' + kColumns % 10};
  static constexpr std::string_view kName{kLetters, kColumns == 128 ? 4 : sizeof(kLetters)};
  using Element = Integer<kBits>;
  using Scale = IntegerScale<Element>;
  static constexpr int kRegionColumns = kColumns;
  static constexpr Rules kRules = {Rule::kAmax, Rule::kSearch};
};

template <class... Types>
struct TypeList {};

template <int... kBits>
using FormatsWithIntegers =
    TypeList<Fp8Tensor, Fp8Row, Fp8Group, Fp8Block, MxFp8, MxFp8E5m2, MxFp6E2m3, MxFp6E3m2, MxFp4,
             NvFp4, Mx4, NvFp4Square, IntegerFormat<kBits, 128>..., IntegerFormat<kBits, 64>...,
             IntegerFormat<kBits, 32>...>;

using Formats = FormatsWithIntegers<3, 4, 5, 6, 8>;

// The bytes of one `mx4` group: 32 codes, then the scale.
inline constexpr int kInlineGroupBytes = 17;

template <class F>
inline constexpr bool kTrains = std::is_same_v<typename F::Scale, TrainingScale>;

template <class F>
inline constexpr bool kSearchesBlocks = std::is_same_v<typename F::Scale, TwoLevelScale>;

template <class F>
inline constexpr bool kHasGlobalScale = kSearchesBlocks<F> || kTrains<F>;

// Whether the cast depends on the largest magnitude of the whole tensor.
template <class F>
inline constexpr bool kUsesTensorAmax = kHasGlobalScale<F> || F::kRegionRows == kWhole;

// A format's type as run-time values.
struct FormatInfo {
  std::string_view name;
  std::string_view element_type;
  std::string_view scale_type;
  int element_bits;
  int mantissa_bits;
  int scale_bytes;
  int region_rows;
  int region_columns;
  Rules rules;
  bool ragged;
  bool transposes;
  bool inline_scales;
  bool has_global_scale;
  bool uses_tensor_amax;
  bool fuses;
  bool integer;
  int block_rows;

  constexpr bool float_scales() const { return scale_bytes == 4; }
  constexpr bool fp8() const { return float_scales() && !integer; }
  // Whether checkpoints hold its codes in a type that is not their own.
  constexpr bool packed() const { return integer || element_bits == 4; }
  // Whether its codes can be chosen by statistics of a layer's inputs.
  constexpr bool calibrates() const {
    return integer || (element_bits == 4 && !inline_scales && block_rows == 1);
  }
  constexpr bool swizzles() const { return scale_bytes == 1 && !inline_scales; }
  constexpr bool Has(ScaleLayout layout) const {
    const bool groups = name == Fp8Group::kName;
    if (layout == ScaleLayout::kColumnMajor) return groups;
    if (layout == ScaleLayout::kPackedE8m0) return groups || (swizzles() && !has_global_scale);
    return layout == ScaleLayout::kPlain || swizzles();
  }
};

template <class... F>
constexpr std::array<FormatInfo, sizeof...(F)> Describe(TypeList<F...> /*formats*/) {
  return {FormatInfo{F::kName, F::Element::kName, F::Scale::kName, F::Element::kStoredBits,
                     F::Element::kMantissaBits, sizeof(typename F::Scale::Stored), F::kRegionRows,
                     F::kRegionColumns, F::kRules, F::kRagged, F::kTransposes, F::kFbgemm,
                     kHasGlobalScale<F>, kUsesTensorAmax<F>, F::kFuses,
                     kIsInteger<typename F::Element>, F::kBlockRows}...};
}

inline constexpr auto kFormats = Describe(Formats{});

// A format and one of its rules.
struct Format {
  uint8_t index = 0;
  Rule rule = Rule::kNone;

  constexpr const FormatInfo& info() const { return kFormats[index]; }
  constexpr const FormatInfo* operator->() const { return &info(); }
  template <class F>
  constexpr bool is() const {
    return info().name == F::kName;
  }
  friend bool operator==(Format, Format) = default;
};

template <class F>
constexpr Format FormatOf(Rule rule = F::kRules[0]) {
  Format format{0, rule};
  while (!format.is<F>()) ++format.index;
  return format;
}

// Reads `format` or `format:rule`. A bare name takes its first rule.
constexpr std::optional<Format> FindFormat(std::string_view name) {
  const size_t colon = name.find(':');
  for (Format format; format.index != kFormats.size(); ++format.index) {
    if (format->name != name.substr(0, colon)) continue;
    for (const Rule rule : format->rules) {
      if (colon == name.npos || (rule != Rule::kNone && NameOf(rule) == name.substr(colon + 1)))
        return Format{format.index, rule};
    }
  }
  return std::nullopt;
}

// Whether F has calibrated kernels.
template <class F>
inline constexpr bool kCalibrates = FormatOf<F>()->calibrates() && !kTrains<F>;

// Calls `visit` with a value of the type of `format`.
template <class Visitor>
void VisitFormat(Format format, const Visitor& visit) {
  if (format == FormatOf<NvFp4Training>()) return visit(NvFp4Training{});
  [&]<class... F>(TypeList<F...>) {
    size_t index = 0;
    ((index++ == format.index ? visit(F{}) : void()), ...);
  }(Formats{});
}

}  // namespace quantd
