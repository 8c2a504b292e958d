#include "tests/casts/oracle.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>

namespace quantd::oracle {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Type {
  int exponent_bits, mantissa_bits;
  // The value of each finite code with no sign, and then the value that would come next.
  std::vector<double> values;

  Type(int exponent_bits, int mantissa_bits, int reserved_codes)
      : exponent_bits(exponent_bits), mantissa_bits(mantissa_bits) {
    const int bias = (1 << (exponent_bits - 1)) - 1;
    for (uint32_t code = 0; code <= sign() - reserved_codes; ++code) {
      const int exponent = static_cast<int>(code >> mantissa_bits);
      const double fraction = std::ldexp(code % (1 << mantissa_bits), -mantissa_bits);
      values.push_back(exponent == 0 ? std::ldexp(fraction, 1 - bias)
                                     : std::ldexp(1 + fraction, exponent - bias));
    }
  }

  uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
  float largest() const { return static_cast<float>(values[values.size() - 2]); }
  bool wide() const { return exponent_bits + mantissa_bits > 7; }

  // The code at or below a magnitude, and how far the magnitude is towards the next.
  std::pair<uint32_t, double> Bracket(double magnitude) const {
    magnitude = std::min<double>(magnitude, wide() ? values.back() : largest());
    const auto below = std::min<size_t>(
        std::ranges::upper_bound(values, magnitude) - values.begin() - 1, values.size() - 2);
    return {below, (magnitude - values[below]) / (values[below + 1] - values[below])};
  }

  uint32_t Nearest(float x, bool ties_away = false) const {
    const auto [below, share] = Bracket(std::fabs(x));
    const bool up = share > 0.5 || (share == 0.5 && (ties_away || below % 2 == 1));
    return below + (up ? 1 : 0) + (std::signbit(x) ? sign() : 0);
  }

  float Value(uint32_t code) const {
    const uint32_t magnitude = code % sign();
    float value = magnitude + 1 < values.size() ? static_cast<float>(values[magnitude]) : kNan;
    if (magnitude + 1 == values.size() && exponent_bits >= 5) value = INFINITY;
    return (code & sign()) != 0 ? -value : value;
  }
};

const Type& TypeNamed(std::string_view name) {
  static const std::map<std::string, Type> types = {
      {"e4m3", {4, 3, 1}}, {"e5m2", {5, 2, 4}},   {"e2m3", {2, 3, 0}},    {"e3m2", {3, 2, 0}},
      {"e2m1", {2, 1, 0}}, {"bf16", {8, 7, 128}}, {"f16", {5, 10, 1024}},
  };
  return types.at(std::string(name));
}

int64_t Cover(int64_t n, int64_t step) { return (n + step - 1) / step; }

// A format laid over one matrix.
struct Layout {
  std::string name, rule;
  const Type* element;
  int64_t rows, columns, height = 1, width = 32, down, across;
  bool swizzled;

  Layout(const std::string& format, int64_t rows, int64_t columns, bool swizzled)
      : name(format.substr(0, format.find(':'))),
        rule(format.substr(format.find(':') + 1)),
        rows(rows),
        columns(columns),
        swizzled(swizzled) {
    const std::string suffix = name.substr(name.find('-') + 1);
    element = &TypeNamed(
        name.ends_with('4') || nvfp4() ? "e2m1" : (suffix.starts_with('e') ? suffix : "e4m3"));
    if (nvfp4()) width = 16;
    if (integer()) width = name.size() == 4 ? 128 : std::stoi(suffix);
    if (name == "fp8-group" || name == "fp8-block") width = 128;
    if (name == "fp8-block") height = 128;
    down = Cover(rows, height);
    across = Cover(columns, width);
    if (name == "fp8-row" || name == "fp8-tensor")
      width = std::max<int64_t>(columns, 1), across = 1;
    if (name == "fp8-tensor") height = std::max<int64_t>(rows, 1), down = 1;
  }

  bool fp8() const { return name.starts_with("fp8"); }
  // It has no use for `element`.
  bool integer() const { return name.starts_with("int"); }
  // An integer is stored with this added.
  float offset() const { return std::ldexp(1.0F, bits() - 1); }
  bool float_scales() const { return fp8() || integer(); }
  bool nvfp4() const { return name.starts_with("nvfp4"); }
  bool trains() const { return rule == "training"; }
  bool mx4() const { return name == "mx4"; }
  // That a code takes up.
  int bits() const { return integer() ? name[3] - '0' : (element->sign() == 8 ? 4 : 8); }
  int64_t data_pitch() const { return mx4() ? across * 17 : columns * bits() / 8; }
  int64_t scale_bytes() const {
    if (mx4()) return 0;
    return swizzled ? Cover(down, 128) * Cover(across, 4) * 512
                    : down * across * (float_scales() ? 4 : 1);
  }
  int64_t FirstBitOf(int64_t row, int64_t column) const {
    return 8 * (row * data_pitch() + (mx4() ? column / 32 : 0)) + column * bits();
  }
  // For mx4, a place in the data.
  int64_t ScaleAt(int64_t r, int64_t c) const {
    if (mx4()) return r * data_pitch() + c * 17 + 16;
    if (swizzled)
      return (r / 128 * Cover(across, 4) + c / 4) * 512 + r % 32 * 16 + r % 128 / 32 * 4 + c % 4;
    return (r * across + c) * (float_scales() ? 4 : 1);
  }
};

std::array<uint64_t, 4> Philox(uint64_t seed, uint64_t counter) {
  std::array<uint64_t, 4> c = {counter % (1ULL << 32), counter >> 32, 0, 0};
  for (uint64_t round = 0; round < 10; ++round) {
    const uint64_t p = c[0] * 0xD2511F53;
    const uint64_t q = c[2] * 0xCD9E8D57;
    c = {(q >> 32) ^ c[1] ^ (seed + round * 0x9E3779B9), q,
         (p >> 32) ^ c[3] ^ ((seed >> 32) + round * 0xBB67AE85), p};
    for (uint64_t& word : c) word %= 1ULL << 32;
  }
  return c;
}

uint32_t RandomBits(uint64_t seed, uint64_t index) { return Philox(seed, index / 4)[index % 4]; }

// The training rule's, for element `place` of the block that starts at `first`.
uint32_t TwelveRandomBits(const Options& options, uint64_t first, int64_t place) {
  const auto word = static_cast<uint32_t>(
      Philox(options.seed.value_or(0), first + (options.transposed ? 1ULL << 63 : 0))[place / 4]);
  constexpr std::array kStarts = {0, 16, 8, 24};
  return std::rotr(word, kStarts[place % 4]) % 4096;
}

float Amax(const std::vector<float>& values) {
  float amax = 0;
  for (const float x : values) {
    if (!std::isfinite(x)) return kNan;
    amax = std::max(amax, std::fabs(x));
  }
  return amax;
}

float RoundUp(float scale, const std::string& rounding) {
  if (rounding.empty()) return scale;
  if (rounding == "pow2") return static_cast<float>(std::exp2(std::ceil(std::log2(double{scale}))));
  const Type& type = TypeNamed(rounding);
  const auto above = std::lower_bound(type.values.begin(), type.values.end() - 2, scale);
  return static_cast<float>(*above);
}

float Fp8Scale(float amax, const Options& options) {
  return RoundUp(std::max(std::min(amax, options.amax_cap.value_or(INFINITY)), 1e-12F) / 448,
                 options.scale_rounding);
}

float IntegerScale(const Layout& layout, const std::vector<float>& region, const Options& options) {
  constexpr std::array<float, 10> kUsual = {0, 0.25, -0.25, 0.5, -0.5, 0.75, -0.75, 1, -1, 1.25};
  constexpr std::array<float, 10> kOfEight = {0,     -0.75, -1.5,  -2.25, -3,
                                              -3.75, -4.5,  -5.25, -6,    -6.75};
  std::vector<std::tuple<float, size_t, float>> ranked;
  float first = 0;
  for (const float more : layout.bits() == 8 ? kOfEight : kUsual) {
    const float top = layout.offset() - 0.5F + more;
    const float s = RoundUp(std::max(Amax(region), 1e-12F) * (1 / top),
                            options.scale_rounding.empty() ? "bf16" : options.scale_rounding);
    if (layout.rule != "search") return s;
    if (ranked.empty()) first = s;
    std::vector<float> sums(region.size() / 16);
    for (size_t i = 0; i < region.size(); ++i) {
      const float scaled = region[i] * (1 / s);
      const float difference =
          scaled - std::nearbyint(std::clamp(scaled, -layout.offset(), layout.offset() - 1));
      sums[i / 16] += difference * difference;
    }
    for (size_t step = 1; step < sums.size(); step *= 2) {
      for (size_t i = 0; i < sums.size(); i += 2 * step) sums[i] += sums[i + step];
    }
    const float ratio = s * (1 / first);
    ranked.emplace_back(sums[0] * (ratio * ratio), ranked.size(), s);
  }
  return std::get<2>(std::ranges::min(ranked));
}

int MxScale(const Layout& layout, float amax) {
  const Type& element = *layout.element;
  if (layout.rule == "rceil") {
    const float ratio = amax * (1 / element.largest());
    return ratio == 0 ? 0
                      : std::max(static_cast<int>(std::ceil(std::log2(double{ratio}))) + 127, 0);
  }
  if (amax < std::numeric_limits<float>::min()) return 0;
  int exponent = 0;
  const double mantissa = 2 * std::frexp(amax, &exponent);
  bool up = false;
  if (layout.rule == "ceil") up = mantissa > 1;
  if (layout.rule == "nearest") up = mantissa > std::sqrt(2.0);
  if (layout.rule == "even")
    up = layout.mx4() ? mantissa > 1.75 : mantissa >= 2 - std::ldexp(1, -element.mantissa_bits - 1);
  return std::clamp(exponent - 1 + (up ? 1 : 0) + 127 - std::ilogb(element.largest()), 0,
                    layout.mx4() ? 252 : 254);
}

int Nvfp4Scale(const Layout& layout, const std::vector<float>& block, const Options& options,
               float g) {
  const int start = static_cast<int>(Encode(
      "e4m3", std::max(Amax(block) / 6 / g, layout.rule == "subnormal" ? 0x1p-9F : 0x1p-6F)));
  if (layout.rule != "search") return start;
  std::vector<std::tuple<float, int, int>> ranked;
  for (int code = std::max(start - 2, 1); code <= std::min(start + 6, 126); ++code) {
    const float s = Decode("e4m3", code);
    if (options.normal_scales && s < 0x1p-6F) continue;
    float error = 0;
    for (const float x : block) {
      const float difference =
          x * (1 / g) - layout.element->Value(layout.element->Nearest(x * (1 / g / s))) * s;
      error += difference * difference;
    }
    ranked.emplace_back(error, std::abs(code - start), code);
  }
  return std::get<2>(std::ranges::min(ranked));
}

constexpr float kLargestFloat = std::numeric_limits<float>::max();

// The training rule's S.
float EncodingScale(const Matrix& input, const Options& options) {
  if (options.global_scale) return std::min(1 / *options.global_scale, kLargestFloat);
  const float amax = Amax(options.amax ? std::vector{*options.amax} : input.values);
  return amax == 0 ? 1 : std::min(2688 / amax, kLargestFloat);
}

// As ChooseScale, which follows.
float ChooseTrainingScale(float amax, float encoding, float g, uint8_t* stored) {
  *stored =
      std::isnan(amax) || std::isnan(g) ? 0x7F : Encode("e4m3", amax * (encoding * (1 / 6.0F)));
  return std::min(1 / (Decode("e4m3", *stored) * g), kLargestFloat);
}

uint32_t EncodeTrainingElement(float scaled, const Options& options, uint64_t first,
                               int64_t place) {
  const Type& e2m1 = TypeNamed("e2m1");
  if (scaled == 0) scaled = 0;
  if (!options.seed) return e2m1.Nearest(scaled);
  const auto [below, share] = e2m1.Bracket(std::fabs(scaled));
  const bool up = std::nearbyint(share * 4096) + TwelveRandomBits(options, first, place) >= 4096;
  return below + (up ? 1 : 0) + (scaled < 0 ? 8 : 0);
}

// Stores the scale of a region, and returns what its elements are divided by (FP8) or multiplied
// by. That is NaN if they are not encoded.
float ChooseScale(const Layout& layout, const std::vector<float>& region, const Options& options,
                  float g, uint8_t* stored) {
  const float amax =
      layout.name == "fp8-tensor" && options.amax ? Amax({*options.amax}) : Amax(region);
  if (layout.fp8()) {
    const float scale = std::isnan(amax) ? kNan : Fp8Scale(amax, options);
    std::memcpy(stored, &scale, 4);
    return scale;
  }
  if (layout.integer()) {
    const float scale = std::isnan(amax) ? kNan : IntegerScale(layout, region, options);
    std::memcpy(stored, &scale, 4);
    return 1 / scale;
  }
  if (layout.name == "nvfp4") {
    *stored = std::isnan(amax) || std::isnan(g) ? 0x7F : Nvfp4Scale(layout, region, options, g);
    return 1 / g / Decode("e4m3", *stored);
  }
  *stored = std::isnan(amax) ? 255 : MxScale(layout, amax);
  return *stored == 255 ? kNan : std::ldexp(1.0F, 127 - *stored);
}

uint32_t EncodeElement(const Layout& layout, float x, float factor, const Options& options,
                       uint64_t index) {
  if (!std::isfinite(x)) return 0x7F;
  const float scaled = layout.fp8() ? x / factor : x * factor;
  if (layout.integer()) {
    const double t = std::clamp(scaled, -layout.offset(), layout.offset() - 1),
                 inner = std::trunc(t);
    if (!options.seed) return static_cast<uint32_t>(std::nearbyint(t) + layout.offset());
    const bool out = std::ldexp(RandomBits(*options.seed, index) >> 8, -24) < std::fabs(t - inner);
    return static_cast<uint32_t>(inner + (out ? std::copysign(1.0, t) : 0) + layout.offset());
  }
  if (!options.seed) return layout.element->Nearest(scaled, layout.mx4());
  const auto [below, share] = layout.element->Bracket(std::fabs(scaled));
  const bool up = std::ldexp(RandomBits(*options.seed, index) >> 8, -24) < share;
  return below + (up ? 1 : 0) + (std::signbit(scaled) ? layout.element->sign() : 0);
}

}  // namespace

uint32_t Encode(const std::string& type, float x) { return TypeNamed(type).Nearest(x); }

float Decode(const std::string& type, uint32_t code) { return TypeNamed(type).Value(code); }

Bytes Store(const std::string& dtype, const std::vector<float>& values) {
  const size_t size = dtype == "f32" ? 4 : 2;
  const Type& type = TypeNamed(size == 4 ? std::string_view("bf16") : dtype);
  Bytes bytes(values.size() * size);
  for (size_t i = 0; i < values.size(); ++i) {
    uint32_t bits = size == 4 ? 0x7FFFFFFF : 0x7FFF;
    if (!std::isnan(values[i]))
      bits = size == 4 ? std::bit_cast<uint32_t>(values[i]) : type.Nearest(values[i]);
    std::memcpy(&bytes[i * size], &bits, size);
  }
  return bytes;
}

std::vector<float> Load(const std::string& dtype, const Bytes& bytes) {
  const size_t size = dtype == "f32" ? 4 : 2;
  const Type& type = TypeNamed(size == 4 ? std::string_view("bf16") : dtype);
  std::vector<float> values(bytes.size() / size);
  for (size_t i = 0; i < values.size(); ++i) {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[i * size], size);
    values[i] = size == 4 ? std::bit_cast<float>(bits) : type.Value(bits);
  }
  return values;
}

Matrix Transformed(Matrix input, const std::string& dtype) {
  constexpr std::array<float, 16> kSigns = {1,  1,  1,  -1, 1,  -1, -1, -1,
                                            -1, -1, -1, 1,  -1, 1,  -1, -1};
  const Matrix given = input;
  for (int64_t row = 0; row < input.rows; ++row) {
    for (int64_t column = 0; column < input.columns; ++column) {
      std::array<float, 16> terms{};
      for (size_t i = 0; i < 16; ++i) {
        const float sign = std::popcount(i & row) % 2 == 0 ? kSigns[i] : -kSigns[i];
        terms[i] = given.at(row / 16 * 16 + static_cast<int64_t>(i), column) * (sign / 4);
      }
      for (size_t step = 1; step < 16; step *= 2) {
        for (size_t i = 0; i < 16; i += 2 * step) terms[i] += terms[i + step];
      }
      input.at(row, column) = terms[0];
    }
  }
  input.values = Load(dtype, Store(dtype, input.values));
  return input;
}

Quantized Quantize(const std::string& format, const Matrix& input, const Options& options) {
  const Layout layout(format, options.transposed ? input.columns : input.rows,
                      options.transposed ? input.rows : input.columns, options.swizzled);
  Quantized output{Bytes(layout.rows * layout.data_pitch()), Bytes(layout.scale_bytes())};
  const float g = Amax(options.amax ? std::vector{*options.amax} : input.values) /
                  (layout.rule == "search" ? 1536.0F : 2688.0F);
  output.global_scale = options.global_scale.value_or(
      g < (layout.rule == "subnormal" ? 0x1p-117F : 0x1p-120F) ? 1 : g);
  const float encoding = EncodingScale(input, options);
  if (layout.trains())
    output.global_scale = options.global_scale.value_or(std::isnan(encoding) ? kNan : 1 / encoding);
  const auto index = [&](int64_t row, int64_t column) {
    return options.transposed ? column * input.columns + row : row * input.columns + column;
  };

  for (int64_t n = 0; n < layout.down * layout.across; ++n) {
    const int64_t r = n / layout.across;
    const int64_t c = n % layout.across;
    const auto for_each = [&](const auto& visit) {
      for (int64_t row = r * layout.height; row < std::min((r + 1) * layout.height, layout.rows);
           ++row) {
        for (int64_t column = c * layout.width;
             column < std::min((c + 1) * layout.width, layout.columns); ++column) {
          visit(row, column, input.values[index(row, column)]);
        }
      }
    };
    std::vector<float> region;
    for_each([&](int64_t, int64_t, float x) { region.push_back(x); });
    const int64_t square_end =
        layout.name == "nvfp4-16x16" ? std::min(r / 16 * 16 + 16, layout.rows) : 0;
    for (int64_t i = r / 16 * 256; i < square_end * 16; ++i)
      region.push_back(input.values[index(i / 16, c * 16 + i % 16)]);
    uint8_t* stored = &(layout.mx4() ? output.data : output.scale)[layout.ScaleAt(r, c)];
    const float factor =
        layout.trains() ? ChooseTrainingScale(Amax(region), encoding, output.global_scale, stored)
                        : ChooseScale(layout, region, options, output.global_scale, stored);
    output.nonfinite |= std::isnan(factor) || std::isnan(Amax(region));
    if (std::isnan(factor)) continue;
    for_each([&](int64_t row, int64_t column, float x) {
      const uint32_t code =
          layout.trains()
              ? EncodeTrainingElement(x * factor, options, index(row, c * 16), column % 16)
              : EncodeElement(layout, x, factor, options, index(row, column));
      for (int64_t i = 0, bit = layout.FirstBitOf(row, column); i < layout.bits(); ++i, ++bit)
        output.data[bit / 8] |= (code >> i & 1) << bit % 8;
    });
  }
  return output;
}

std::vector<float> Dequantize(const std::string& format, const Quantized& input, int64_t rows,
                              int64_t columns, bool swizzled) {
  const Layout layout(format, rows, columns, swizzled);
  const Type& e4m3 = TypeNamed("e4m3");
  std::vector<float> values;
  for (int64_t n = 0; n < rows * columns; ++n) {
    const int64_t row = n / columns;
    const int64_t column = n % columns;
    const uint8_t* stored =
        &(layout.mx4() ? input.data
                       : input.scale)[layout.ScaleAt(row / layout.height, column / layout.width)];
    float scale = *stored == 255 ? kNan : std::ldexp(1.0F, *stored - 127);
    if (layout.float_scales()) std::memcpy(&scale, stored, 4);
    if (layout.nvfp4()) scale = e4m3.Value(*stored) * input.global_scale;
    uint32_t code = 0;
    for (int64_t i = 0, bit = layout.FirstBitOf(row, column); i < layout.bits(); ++i, ++bit)
      code |= (input.data[bit / 8] >> bit % 8 & 1U) << i;
    if (layout.mx4() && code == 8) code = 0;
    values.push_back((layout.integer() ? static_cast<float>(code) - layout.offset()
                                       : layout.element->Value(code)) *
                     scale);
  }
  return values;
}

}  // namespace quantd::oracle
