#include "client/checkpoint/output/pass.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/source_fault.h"
#include "client/checkpoint/output/copy.h"
#include "client/checkpoint/steps/scan.h"

namespace quantd {
namespace {

// The powers of two that E4M3 holds, less the subnormal ones, which Marlin takes for zero.
constexpr int kTopOctave = 8, kBottomOctave = -6;
// The E8M0 code under which a global scale would be too small to have a reciprocal.
constexpr int kLeastTopCode = 32;
constexpr int64_t kBlockBytes = 16, kPieceBlocks = 1 << 16;

absl::Status CopyBytes(const SourceTensor& from, const TensorEntry& to, const OutputFile& output,
                       const Client::Progress& progress) {
  return CopyTensor({{from}, {to}}, output, /*refuse_nan=*/false, progress);
}

absl::StatusOr<int> TopCode(std::span<const SourceTensor> scales) {
  uint8_t top = kLeastTopCode;
  for (const SourceTensor& tensor : scales) {
    std::vector<uint8_t> codes(tensor->bytes);
    QD_RETURN_IF_ERROR(tensor.shard->file.Read(tensor->offset, tensor->bytes, codes.data()));
    for (const uint8_t code : codes) top = std::max(top, code);
  }
  return top;
}

// What each byte of a block holds: the sum of its two squares.
const std::array<float, 256>& Squares() {
  static const std::array<float, 256> squares = [] {
    std::array<float, 256> sums{};
    for (uint32_t byte = 0; byte < sums.size(); ++byte) {
      for (const float x : {Decode<E2M1>(byte & 15), Decode<E2M1>(byte >> 4)}) sums[byte] += x * x;
    }
    return sums;
  }();
  return squares;
}

// Rounds a block's codes again, under a scale that is `octaves` above its own, `scale`.
void Shrink(std::span<uint8_t> block, int octaves, double scale, CastError& error) {
  for (uint8_t& byte : block) {
    uint32_t codes = 0;
    for (const int shift : {0, 4}) {
      const float x = Decode<E2M1>(byte >> shift & 15);
      const uint32_t code = Encode<E2M1>(std::ldexp(x, -octaves));
      const double lost = (x - std::ldexp(double{Decode<E2M1>(code)}, octaves)) * scale;
      error += {0, lost * lost, static_cast<float>(std::abs(lost))};
      codes |= code << shift;
    }
    byte = codes;
  }
}

// Both halves of an MX block get its scale, under a global one that is a power of two. That is
// exact within 14 octaves of the set's largest scale.
absl::StatusOr<CastError> ToNvFp4(const Pass& pass, int top, const OutputFile& output,
                                  const Client::Progress& progress) {
  const SourceTensor &data = pass.from.data, &scale = pass.from.scale;
  const InFile to_data = output.Find(pass.data), to_scale = output.Find(pass.scale);
  CastError error;
  std::vector<uint8_t> codes, exponents, scales;
  for (int64_t first = 0; first < scale->bytes; first += kPieceBlocks) {
    const int64_t count = std::min(kPieceBlocks, scale->bytes - first);
    codes.resize(count * kBlockBytes), exponents.resize(count), scales.resize(2 * count);
    QD_RETURN_IF_ERROR(
        data.shard->file.Read(data->offset + first * kBlockBytes, std::ssize(codes), codes.data()));
    QD_RETURN_IF_ERROR(scale.shard->file.Read(scale->offset + first, count, exponents.data()));
    for (int64_t i = 0; i < count; ++i) {
      const std::span block(&codes[i * kBlockBytes], kBlockBytes);
      const double own = MxFp4::Scale::Value(exponents[i], {});
      float squares = 0;
      for (const uint8_t byte : block) squares += Squares()[byte];
      error.signal += squares * own * own;
      const int octave = exponents[i] - top + kTopOctave;
      if (octave < kBottomOctave) Shrink(block, kBottomOctave - octave, own, error);
      scales[2 * i] = scales[2 * i + 1] = Encode<E4M3>(PowerOfTwo(std::max(octave, kBottomOctave)));
    }
    QD_RETURN_IF_ERROR(
        to_data.file->Write(to_data.offset + first * kBlockBytes, std::ssize(codes), codes.data()));
    QD_RETURN_IF_ERROR(to_scale.file->Write(to_scale.offset + 2 * first, 2 * count, scales.data()));
    QD_RETURN_IF_ERROR(progress(count * (kBlockBytes + 1)));
  }
  return error;
}

}  // namespace

absl::StatusOr<StepResult> PassTensor(const Pass& pass, const OutputFile& output,
                                      const Client::Progress& progress) {
  const QuantizedInput& from = pass.from;
  QD_ASSIGN_OR_RETURN(const Scan scan, Scan::Of(from));
  if (const std::string fault = scan.Fault(from); !fault.empty())
    return SourceFault("tensor ", fault);
  StepResult result;
  float global = from.cast.options.global_scale.value_or(1);
  if (pass.converts()) {
    QD_ASSIGN_OR_RETURN(const int top, TopCode(pass.set_scales));
    QD_ASSIGN_OR_RETURN(result.error, ToNvFp4(pass, top, output, progress));
    global = PowerOfTwo(top - 127 - kTopOctave);
  } else {
    QD_RETURN_IF_ERROR(CopyBytes(from.data, pass.data, output, progress));
    if (pass.format->float_scales() && from.scale->dtype != pass.scale.dtype) {
      QD_ASSIGN_OR_RETURN(const std::vector<float> scales, from.scale.ReadFloats());
      QD_RETURN_IF_ERROR(output.WriteFloats(pass.scale, scales));
      QD_RETURN_IF_ERROR(progress(from.scale->bytes));
    } else {
      QD_RETURN_IF_ERROR(CopyBytes(from.scale, pass.scale, output, progress));
    }
  }
  if (pass.global_scale_divides != from.cast.options.global_scale_divides) global = 1 / global;
  if (pass.format->has_global_scale)
    QD_RETURN_IF_ERROR(output.WriteFloats(pass.global_scale, {&global, 1}));
  return result;
}

}  // namespace quantd
