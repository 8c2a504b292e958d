// docs/formats.md, written out again as plainly as possible. It shares no code with //kernels:
// elements come from searching a table of values, and scales from frexp.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace quantd::oracle {

using Bytes = std::vector<uint8_t>;

struct Matrix {
  int64_t rows = 0, columns = 0;
  std::vector<float> values;

  float& at(int64_t row, int64_t column) { return values[row * columns + column]; }
  float at(int64_t row, int64_t column) const { return values[row * columns + column]; }
};

struct Options {
  bool swizzled = false;
  bool transposed = false;
  std::optional<float> amax, global_scale, amax_cap;
  // "", "pow2", "bf16" or "f16".
  std::string scale_rounding;
  std::optional<uint64_t> seed;
  bool normal_scales = false;
};

struct Quantized {
  Bytes data, scale;
  float global_scale = 1;
  bool nonfinite = false;
};

// `type` is "e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "bf16" or "f16". The first five saturate.
uint32_t Encode(const std::string& type, float x);
float Decode(const std::string& type, uint32_t code);

// To and from the bytes of "bf16", "f16" or "f32".
Bytes Store(const std::string& dtype, const std::vector<float>& values);
std::vector<float> Load(const std::string& dtype, const Bytes& bytes);

// The Hadamard transform of each 16 rows of each column, rounded to `dtype`.
Matrix Transformed(Matrix input, const std::string& dtype);

// `format` is a name with its rule.
Quantized Quantize(const std::string& format, const Matrix& input, const Options& options);
std::vector<float> Dequantize(const std::string& format, const Quantized& input, int64_t rows,
                              int64_t columns, bool swizzled);

}  // namespace quantd::oracle
