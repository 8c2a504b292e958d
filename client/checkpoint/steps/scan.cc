#include "client/checkpoint/steps/scan.h"

#include <algorithm>
#include <cmath>

#include "base/status_macros.h"

namespace quantd {
namespace {

constexpr int64_t kPieceBytes = 1 << 20;
constexpr double kLargestE4m3 = 448, kLargestE2m1 = 6;

template <class Visit>
absl::Status ForPieces(const SourceTensor& tensor, const Visit& visit) {
  std::vector<uint8_t> piece;
  for (int64_t done = 0; done < tensor->bytes; done += kPieceBytes) {
    piece.resize(std::min(kPieceBytes, tensor->bytes - done));
    QD_RETURN_IF_ERROR(
        tensor.shard->file.Read(tensor->offset + done, std::ssize(piece), piece.data()));
    visit(piece);
  }
  return absl::OkStatus();
}

// Sets `bound` to that of the scales.
absl::Status ScanScales(const QuantizedInput& input, Scan& scan) {
  const FormatInfo& format = input.cast.kernel.format.info();
  if (format.float_scales()) {
    QD_ASSIGN_OR_RETURN(const std::vector<float> values, input.scale.ReadFloats());
    for (const float value : values) {
      scan.bad_scales += !std::isfinite(value) || (value < 0 && !format.integer) ? 1 : 0;
      scan.bound = std::max<double>(scan.bound, std::abs(value));
    }
    return absl::OkStatus();
  }
  // E4M3 is NaN or negative from 0x7F up.
  const uint8_t first_bad = format.has_global_scale ? kE4m3Nan : 0xFF;
  uint8_t largest = 0;
  QD_RETURN_IF_ERROR(ForPieces(input.scale, [&](const std::vector<uint8_t>& codes) {
    scan.bad_scales +=
        std::ranges::count_if(codes, [&](uint8_t code) { return code >= first_bad; });
    largest = std::max(largest, std::ranges::max(codes));
  }));
  const double global = input.cast.options.global_scale.value_or(1);
  scan.bound = format.has_global_scale
                   ? kLargestE4m3 * (input.cast.options.global_scale_divides ? 1 / global : global)
                   : std::ldexp(1.0, largest - 127);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Scan> Scan::Of(const QuantizedInput& input) {
  Scan scan;
  QD_RETURN_IF_ERROR(ScanScales(input, scan));
  const FormatInfo& format = input.cast.kernel.format.info();
  const double largest_float = format.packed() ? kLargestE2m1 : kLargestE4m3;
  scan.bound *= format.integer ? 1 << (format.element_bits - 1) : largest_float;
  if (format.packed()) return scan;
  QD_RETURN_IF_ERROR(ForPieces(input.data, [&](const std::vector<uint8_t>& codes) {
    scan.nan_codes +=
        std::ranges::count_if(codes, [](uint8_t code) { return (code & kE4m3Nan) == kE4m3Nan; });
  }));
  return scan;
}

std::string Scan::Fault(const QuantizedInput& input) const {
  if (bad_scales > 0)
    return absl::StrCat(input.scale->name, " has NaN, infinite or negative scales: ", bad_scales);
  return nan_codes > 0 ? absl::StrCat(input.data->name, " has NaN codes: ", nan_codes) : "";
}

}  // namespace quantd
