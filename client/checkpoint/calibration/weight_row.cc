#include "client/checkpoint/calibration/weight_row.h"

#include <algorithm>

#include "base/status_macros.h"

namespace quantd {
namespace {

TensorEntry RowOf(const SourceTensor& tensor, int64_t row, int64_t rows, int64_t pitch = 0) {
  TensorEntry entry = *tensor.entry;
  entry.bytes /= rows;
  entry.offset += row * std::max(pitch, entry.bytes);
  return entry;
}

absl::StatusOr<std::vector<uint8_t>> ReadBytes(const SourceTensor& tensor) {
  std::vector<uint8_t> bytes(tensor->bytes);
  QD_RETURN_IF_ERROR(tensor.shard->file.Read(tensor->offset, tensor->bytes, bytes.data()));
  return bytes;
}

// What the codes of each region of a row are multiplied by.
absl::StatusOr<std::vector<float>> ReadScales(const QuantizedInput& matrix, int64_t row) {
  const FormatInfo& format = matrix.cast.kernel.format.info();
  const TensorEntry entry =
      RowOf(matrix.scale, format.region_rows == kWhole ? 0 : row / format.region_rows,
            matrix.cast.ExtentOf(kScale).rows);
  const SourceTensor scales{matrix.scale.shard, &entry};
  if (format.float_scales()) return scales.ReadFloats();
  QD_ASSIGN_OR_RETURN(const std::vector<uint8_t> codes, ReadBytes(scales));
  const ScaleContext context{.global_divides = matrix.cast.options.global_scale_divides,
                             .global = matrix.cast.options.global_scale.value_or(1)};
  std::vector<float> values(codes.size());
  std::ranges::transform(codes, values.begin(), [&](uint8_t code) {
    return format.has_global_scale ? NvFp4::Scale::Value(code, context)
                                   : MxFp4::Scale::Value(code, context);
  });
  return values;
}

}  // namespace

absl::StatusOr<std::vector<float>> ReadRow(const WideInput& matrix, int64_t row) {
  const int64_t rows = matrix.tensor->shape[matrix.strides.transposed_rows != 0 ? 1 : 0];
  const TensorEntry entry = RowOf(matrix.tensor, row, rows, matrix.strides.pitch);
  return SourceTensor{matrix.tensor.shard, &entry}.ReadFloats();
}

absl::StatusOr<std::vector<float>> ReadRow(const QuantizedInput& matrix, int64_t row) {
  const TensorEntry entry = RowOf(matrix.data, row, matrix.cast.window.rows);
  QD_ASSIGN_OR_RETURN(const std::vector<uint8_t> codes, ReadBytes({matrix.data.shard, &entry}));
  QD_ASSIGN_OR_RETURN(const std::vector<float> scales, ReadScales(matrix, row));
  std::vector<float> values(matrix.cast.window.columns);
  VisitFormat(matrix.cast.kernel.format, [&]<class F>(F) {
    const size_t region = F::kRegionColumns == kWhole ? values.size() : F::kRegionColumns;
    for (size_t k = 0; k < values.size(); ++k) {
      const uint32_t code = CodeAt<typename F::Element>(codes.data(), static_cast<int64_t>(k));
      values[k] = Decode<typename F::Element>(code) * scales[k / region];
    }
  });
  return values;
}

}  // namespace quantd
