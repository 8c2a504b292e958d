#include "client/slab.h"

#include <utility>

#include "base/hash.h"
#include "base/rows.h"
#include "base/status_macros.h"
#include "client/transposed.h"
#include "kernels/names.h"

namespace quantd {

namespace {

template <class Number>
absl::Cord Sharing(std::shared_ptr<const void> owner, const std::vector<Number>& numbers) {
  return absl::MakeCordFromExternal(
      {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(Number)},
      [owner = std::move(owner)] {});
}

}  // namespace

v1::DataType ToWire(DType dtype) {
  if (dtype == DType::kF32) return v1::DATA_TYPE_F32;
  return dtype == DType::kF16 ? v1::DATA_TYPE_F16 : v1::DATA_TYPE_BF16;
}

v1::Orientation ToWire(Orientation orientation) {
  if (orientation == Orientation::kBoth) return v1::ORIENTATION_BOTH;
  return orientation == Orientation::kTransposed ? v1::ORIENTATION_TRANSPOSED
                                                 : v1::ORIENTATION_ROWWISE;
}

v1::ScaleLayout ToWire(ScaleLayout layout) {
  return static_cast<v1::ScaleLayout>(static_cast<int>(layout) + v1::SCALE_LAYOUT_PLAIN);
}

bool Travels(const Place& place) {
  const auto* file = std::get_if<InFile>(&place.where);
  return file == nullptr ? !std::holds_alternative<InRegion>(place.where) : !file->shared;
}

int64_t Slab::Pitch(Part part) const {
  const int64_t pitch = job->places[part].pitch;
  return pitch == 0 ? job->StoredRowBytes(part) : pitch;
}

int64_t Slab::Offset(Part part) const {
  const Extent origin = cast.OriginOf(part);
  return origin.rows * Pitch(part) + origin.row_bytes;
}

absl::StatusOr<absl::Cord> Slab::Read(Part part) const {
  const Extent extent = cast.ExtentOf(part);
  if (extent.bytes() == 0) return absl::Cord();
  // Always a copy: after a failed call, gRPC may go on reading a request for a while.
  uint8_t* bytes = nullptr;
  absl::Cord content = NewCord(extent.bytes(), bytes);
  if (const auto* memory = std::get_if<InMemory>(&job->places[part].where)) {
    CopyRows({bytes, extent.row_bytes},
             {static_cast<uint8_t*>(memory->bytes) + Offset(part), Pitch(part)}, extent);
  } else if (job->places[part].transposed_rows != 0) {
    QD_RETURN_IF_ERROR(ReadTransposed(job->places[part], cast, bytes));
  } else {
    const auto& file = std::get<InFile>(job->places[part].where);
    QD_RETURN_IF_ERROR(
        ReadRows(*file.file, file.offset + Offset(part), Pitch(part), extent, bytes));
  }
  return content;
}

absl::Status Slab::Write(Part part, const absl::Cord& content) const {
  const Extent extent = cast.ExtentOf(part);
  if (extent.bytes() == 0 || !job->Writes(part) || !Travels(job->places[part]))
    return absl::OkStatus();
  if (std::cmp_not_equal(content.size(), extent.bytes())) {
    return absl::InternalError(absl::StrCat("the daemon sent ", content.size(), " bytes of ",
                                            NameOf(part), ", not ", extent.bytes()));
  }
  if (const auto* memory = std::get_if<InMemory>(&job->places[part].where)) {
    CopyFromCord(content, extent.row_bytes,
                 {static_cast<uint8_t*>(memory->bytes) + Offset(part), Pitch(part)}, extent);
    return absl::OkStatus();
  }
  const auto& file = std::get<InFile>(job->places[part].where);
  absl::Cord flat = content;
  const auto* bytes = reinterpret_cast<const uint8_t*>(flat.Flatten().data());
  if (job->places[part].transposed_rows != 0)
    return WriteTransposed(job->places[part], cast, bytes);
  return WriteRows(*file.file, file.offset + Offset(part), Pitch(part), extent, bytes);
}

absl::Status Slab::FillBuffer(Part part, v1::Buffer& buffer) const {
  if (!job->Reads(part) && !job->Writes(part)) return absl::OkStatus();
  const Place& place = job->places[part];
  if (Travels(place)) {
    if (job->Writes(part)) return absl::OkStatus();
    QD_ASSIGN_OR_RETURN(const absl::Cord content, Read(part));
    buffer.set_content(content);
    if (checksums) buffer.set_checksum(Checksum({content}));
    return absl::OkStatus();
  }
  buffer.set_row_pitch(Pitch(part));
  if (const auto* region = std::get_if<InRegion>(&place.where)) {
    const Extent extent = cast.ExtentOf(part);
    v1::RegionRange& range = *buffer.mutable_region();
    range.set_region(region->region);
    range.set_offset(region->offset + Offset(part));
    range.set_length(extent.bytes() == 0 ? 0 : (extent.rows - 1) * Pitch(part) + extent.row_bytes);
    return absl::OkStatus();
  }
  const auto& file = std::get<InFile>(place.where);
  v1::FileRange& range = *buffer.mutable_file();
  range.set_path(file.file->path().native());
  range.set_offset(file.offset + Offset(part));
  if (file.modified_ns) range.set_modified_ns(*file.modified_ns);
  range.set_transposed(place.transposed_rows != 0);
  if (range.transposed() && cast.window.rows > 0)
    range.set_offset(TransposesOf(place, cast).front().offset);
  return absl::OkStatus();
}

absl::Status Slab::FillFusedOp(v1::Tensor& tensor) const {
  const FusedOptions& options = cast.options.fused;
  const auto gate = [&](v1::SiluMul& op) {
    op.set_limit(options.limit);
    op.set_alpha(options.alpha);
    op.set_beta(options.beta);
  };
  switch (cast.kernel.fused) {
    case FusedOp::kNone:
      return absl::OkStatus();
    case FusedOp::kSiluMul:
      gate(*tensor.mutable_silu_mul());
      return absl::OkStatus();
    case FusedOp::kSiluMulBackward:
      gate(*tensor.mutable_silu_mul_backward()->mutable_forward());
      return FillBuffer(kGradient, *tensor.mutable_silu_mul_backward()->mutable_gradient());
    case FusedOp::kRmsNorm:
    case FusedOp::kAddRmsNorm:
      break;
  }
  v1::RmsNorm& op = *tensor.mutable_rms_norm();
  op.set_epsilon(options.epsilon);
  op.set_weight_plus_one(options.weight_plus_one);
  op.set_f32_weight(options.f32_weight);
  if (cast.Uses(kResidual)) QD_RETURN_IF_ERROR(FillBuffer(kResidual, *op.mutable_residual()));
  return FillBuffer(kWeight, *op.mutable_weight());
}

absl::Status Slab::FillInput(v1::Tensor& tensor) const {
  if (Job* source = job->source.get())
    return Slab{source, {source->cast.kernel, cast.window, source->cast.options}, checksums}
        .FillInput(tensor);
  tensor.add_shape(cast.window.total_rows);
  tensor.add_shape(cast.window.total_columns);
  if (!cast.window.whole()) {
    v1::Window& window = *tensor.mutable_window();
    window.set_row(cast.window.row);
    window.set_column(cast.window.column);
    window.set_rows(cast.window.rows);
    window.set_columns(cast.window.columns);
  }
  if (cast.kernel.op != Op::kDequantize) {
    tensor.mutable_plain()->set_dtype(ToWire(cast.kernel.dtype));
    QD_RETURN_IF_ERROR(FillFusedOp(tensor));
    return FillBuffer(kValues, *tensor.mutable_plain()->mutable_values());
  }
  v1::QuantizedTensor& quantized = *tensor.mutable_quantized();
  quantized.set_format(NameOf(cast.kernel.format));
  quantized.set_scale_layout(ToWire(cast.options.scale_layout));
  if (cast.options.global_scale) quantized.set_global_scale(*cast.options.global_scale);
  quantized.set_global_scale_divides(cast.options.global_scale_divides);
  QD_RETURN_IF_ERROR(FillBuffer(kData, *quantized.mutable_data()));
  return FillBuffer(kScale, *quantized.mutable_scale());
}

absl::Status Slab::Fill(v1::QuantizeItem& item) const {
  const CastOptions& options = cast.options;
  item.set_format(NameOf(cast.kernel.format));
  item.set_scale_layout(ToWire(options.scale_layout));
  item.set_orientation(ToWire(cast.kernel.orientation));
  if (options.amax) item.set_amax(*options.amax);
  item.set_amax_set(amax_set);
  item.set_hadamard(cast.kernel.hadamard);
  if (options.transposed_amax) item.set_transposed_amax(*options.transposed_amax);
  if (options.global_scale) item.set_global_scale(*options.global_scale);
  if (options.amax_cap) item.set_amax_cap(*options.amax_cap);
  if (options.stochastic_seed) item.set_stochastic_seed(*options.stochastic_seed);
  item.set_scale_rounding(static_cast<v1::ScaleRounding>(options.scale_rounding));
  item.set_normal_scales(options.normal_scales);
  item.set_measure_error(job->measuring != Measuring::kOff);
  item.set_want_checksum(checksums);
  item.set_discard_output(job->measuring == Measuring::kOnly);
  QD_RETURN_IF_ERROR(FillBuffer(kData, *item.mutable_data()));
  QD_RETURN_IF_ERROR(FillBuffer(kScale, *item.mutable_scale()));
  if (cast.Uses(kTransposedData)) {
    QD_RETURN_IF_ERROR(FillBuffer(kTransposedData, *item.mutable_transposed_data()));
    QD_RETURN_IF_ERROR(FillBuffer(kTransposedScale, *item.mutable_transposed_scale()));
  }
  item.set_want_wide(options.wide_output);
  if (cast.kernel.calibrated) {
    v1::InputStatistics& statistics = *item.mutable_statistics();
    statistics.set_mean_squares(Sharing(job->statistics, job->statistics->mean_squares));
    statistics.set_low_rank(Sharing(job->statistics, job->statistics->low_rank));
    if (checksums)
      statistics.set_checksum(Checksum({statistics.mean_squares(), statistics.low_rank()}));
  }
  if (cast.Uses(kRowWeights))
    QD_RETURN_IF_ERROR(FillBuffer(kRowWeights, *item.mutable_row_weights()));
  if (cast.Uses(kSum)) QD_RETURN_IF_ERROR(FillBuffer(kSum, *item.mutable_sum()));
  if (cast.Uses(kWide)) QD_RETURN_IF_ERROR(FillBuffer(kWide, *item.mutable_wide()));
  return FillInput(*item.mutable_input());
}

absl::Status Slab::Fill(v1::DequantizeItem& item) const {
  item.set_dtype(ToWire(cast.kernel.dtype));
  item.set_measure_error(job->measuring == Measuring::kOnly);
  item.set_want_checksum(checksums);
  QD_RETURN_IF_ERROR(FillBuffer(kValues, *item.mutable_values()));
  return FillInput(*item.mutable_input());
}

absl::Status Slab::Fill(v1::AmaxItem& item) const {
  item.set_hadamard(cast.kernel.hadamard);
  return FillInput(*item.mutable_input());
}

absl::Status Slab::Take(const v1::QuantizeResult& reply) {
  const v1::ErrorSums& sums = reply.error_sums();
  result = {.amax = BitsOf(reply.amax()),
            .global_scale = reply.global_scale(),
            .transposed_global_scale = reply.transposed_global_scale(),
            .nonfinite = reply.nonfinite(),
            .error = {sums.signal(), sums.noise(), sums.worst()}};
  QD_RETURN_IF_ERROR(Write(kData, reply.data()));
  QD_RETURN_IF_ERROR(Write(kSum, reply.sum()));
  QD_RETURN_IF_ERROR(Write(kWide, reply.wide()));
  QD_RETURN_IF_ERROR(Write(kTransposedData, reply.transposed_data()));
  // Every window of an fp8-tensor has the one scale, and the first writes it.
  if (cast.kernel.format.is<Fp8Tensor>() && cast.window.row + cast.window.column != 0)
    return absl::OkStatus();
  QD_RETURN_IF_ERROR(Write(kScale, reply.scale()));
  return Write(kTransposedScale, reply.transposed_scale());
}

absl::Status Slab::Take(const v1::DequantizeResult& reply) {
  result.error = {reply.error_sums().signal(), reply.error_sums().noise(),
                  reply.error_sums().worst()};
  return Write(kValues, reply.values());
}

absl::Status Slab::Take(const v1::AmaxResult& reply) {
  result.amax = BitsOf(reply.amax());
  result.transposed_amax = BitsOf(reply.transposed_amax());
  result.nonfinite = !IsFinite(result.amax);
  return absl::OkStatus();
}

absl::Status Slab::FindAmax() {
  QD_ASSIGN_OR_RETURN(absl::Cord content, Read(kValues));
  const uint32_t amax =
      AmaxBits(cast.kernel.dtype, reinterpret_cast<const uint8_t*>(content.Flatten().data()),
               cast.window.rows * cast.window.columns);
  result = {.amax = IsFinite(amax) ? amax : kQuietNanBits, .nonfinite = !IsFinite(amax)};
  return absl::OkStatus();
}

}  // namespace quantd
