#include <algorithm>
#include <cstring>

#include "kernels/cpu/columns.h"
#include "kernels/cpu/tiles.h"
#include "kernels/pack.h"

namespace quantd::cpu {
namespace {

// Writes one of a task's two outputs, a span at a time. Rows and columns are the output's.
template <class F>
class SpanWriter {
 public:
  using Element = typename F::Element;
  using Scale = typename F::Scale;
  static constexpr int64_t kRegion = kSpanRegion<F>;
  static constexpr int64_t kMaxRegions = kSpan / kRegion;

  SpanWriter(const Steps& steps, const Task& task, bool transposed)
      : steps_(steps),
        task_(task),
        planes_(transposed ? task.transposed : task.rowwise),
        transposed_(transposed),
        context_(ContextOf<F>(task, transposed)),
        row_stride_(transposed ? 1 : task.index_pitch),
        column_stride_(transposed ? task.index_pitch : 1) {}

  bool nonfinite() const { return nonfinite_; }
  uint32_t tensor_amax() const { return context_.tensor_amax; }

  // Sets the scales of the spans that follow, from the amax of each of their regions.
  void SetScales(const uint32_t* amaxes, int64_t regions) {
    const ScaleContext context = context_;
    uint32_t failed = 0;
    for (int64_t i = 0; i < regions; ++i) {
      const Scale scale = Scale::For(amaxes[i], context);
      stored_[i] = scale.stored;
      factors_[i] = scale.factor;
      finite_[i] = scale.finite ? 1 : 0;
      failed |= finite_[i] ^ 1;
    }
    regions_ = regions;
    all_finite_ = failed == 0;
    nonfinite_ |= !all_finite_;
  }

  // `row` and `column` count regions.
  void StoreScales(int64_t row, int64_t column) const {
    if (task_.layout == ScaleLayout::kPlain && !F::kFbgemm) {
      std::memcpy(ScaleAddress<F>(planes_, task_.layout, row, column), stored_,
                  regions_ * sizeof(stored_[0]));
      return;
    }
    for (int64_t i = 0; i < regions_; ++i) {
      uint8_t* to = ScaleAddress<F>(planes_, task_.layout, row, column + i);
      if (NarrowsScales<F>(task_.layout)) {
        *to = NarrowScale(stored_[i]);
      } else {
        std::memcpy(to, &stored_[i], sizeof(stored_[0]));
      }
    }
  }

  void StoreCodes(const float* values, int64_t row, int64_t column, int64_t count) {
    uint8_t* to = planes_.data.At(row, ChunkOffset<F>(column / kChunk));
    const int64_t padded = RoundUp(count, kSpanStep);
    uint8_t buffer[kSpan];
    uint8_t* codes = padded == count && !F::kFbgemm ? to : buffer;
    if (task_.stochastic || context_.software) {
      EncodeByChunks(values, padded,
                     task_.first_index + row * row_stride_ + column * column_stride_, codes);
    } else {
      constexpr Scaling kMultiply =
          F::kFbgemm ? Scaling::kMultiplyTiesAway
                     : (kTrains<F> ? Scaling::kMultiplyPlusZero : Scaling::kMultiply);
      steps_.template Of<Element>().encode(values, padded, factors_, kRegion,
                                           Scale::kDivides ? Scaling::kDivide : kMultiply, codes);
    }
    for (int64_t i = 0; !all_finite_ && i < regions_; ++i) {
      if (finite_[i] == 0)
        std::memset(codes + Bytes(i * kRegion), 0, Bytes(std::min(kRegion, padded - i * kRegion)));
    }
    if (F::kRegionRows == kWhole && all_finite_) MarkNonfinite(values, padded, codes);
    if (F::kFbgemm) {
      for (int64_t i = 0; i < regions_; ++i)
        std::memcpy(to + i * kInlineGroupBytes, codes + i * 16, 16);
    } else if (codes != to) {
      std::memcpy(to, codes, Bytes(count));
    }
  }

  // All the steps, for regions that lie within the span.
  void Write(const float* values, int64_t row, int64_t column, int64_t count) {
    uint32_t amaxes[kMaxRegions];
    steps_.amax(values, RoundUp(count, kSpanStep), kRegion, amaxes);
    SetScales(amaxes, CeilDiv(count, kRegion));
    if constexpr (kSearchesBlocks<F>) {
      if (context_.rule == Rule::kSearch) Search(values);
    } else if constexpr (kIsInteger<Element>) {
      if (context_.rule == Rule::kSearch) SearchIntegers(values, amaxes);
    }
    StoreScales(row, column / kRegion);
    StoreCodes(values, row, column, count);
  }

  // The same for regions of several rows, whose spans `values_of(row)` gives.
  template <class Reader>
  void WriteBand(const Tile& band, const Reader& values_of) {
    const int64_t count = band.column_end - band.column, regions = CeilDiv(count, kRegion);
    uint32_t amaxes[kMaxRegions] = {};
    for (int64_t row = band.row; row < band.row_end; ++row) {
      uint32_t of_row[kMaxRegions];
      steps_.amax(values_of(row), RoundUp(count, kSpanStep), kRegion, of_row);
      for (int64_t i = 0; i < regions; ++i) amaxes[i] = std::max(amaxes[i], of_row[i]);
    }
    SetScales(amaxes, regions);
    for (int64_t row = band.row; row < band.row_end; ++row) {
      if (row % F::kRegionRows == 0) StoreScales(row / F::kRegionRows, band.column / kRegion);
      StoreCodes(values_of(row), row, band.column, count);
    }
  }

 private:
  static int64_t Bytes(int64_t elements) { return elements * Element::kStoredBits / 8; }

  static ChunkValues ChunkAt(const float* values) {
    ChunkValues chunk;
    std::memcpy(chunk.at, values, sizeof(chunk));
    return chunk;
  }

  Scale ScaleAt(int64_t region) const {
    Scale scale{stored_[region], finite_[region] != 0, factors_[region]};
    if constexpr (Scale::kDivides) scale.reciprocal = 1 / scale.factor;
    return scale;
  }

  ChunkCodes<Element> PackAtRandom(const ChunkValues& chunk, uint64_t first_index) const {
    if constexpr (kTrains<F>) {
      return PackDithered(chunk, ChunkRandomness(task_.Seed(), first_index, transposed_));
    } else {
      return PackStochastic<Element>(chunk, task_.Seed(), {first_index, column_stride_});
    }
  }

  void EncodeByChunks(const float* values, int64_t count, uint64_t first_index,
                      uint8_t* codes) const {
    for (int64_t i = 0; i < count; i += kChunk) {
      const Scale scale = ScaleAt(i / kRegion);
      ChunkValues chunk = ChunkAt(values + i);
      for (float& x : chunk.at)
        x = F::kFbgemm && !task_.stochastic ? BreakTieAway(scale.Apply(x)) : scale.Apply(x);
      const auto packed = task_.stochastic ? PackAtRandom(chunk, first_index + i * column_stride_)
                                           : PackInSoftware<Element>(chunk);
      std::memcpy(codes + Bytes(i), &packed, packed.kBytes);
    }
  }

  void Search(const float* values) {
    int32_t codes[kMaxRegions];
    for (int64_t i = 0; i < regions_; ++i) {
      codes[i] = context_.software
                     ? ScaleAt(i).Search(ChunkAt(values + i * kChunk), context_).stored
                     : stored_[i];
    }
    if (!context_.software) steps_.search(values, regions_, context_, codes);
    for (int64_t i = 0; i < regions_; ++i) {
      if (finite_[i] == 0) continue;
      const Scale scale = Scale::FromCode(codes[i], context_);
      stored_[i] = scale.stored;
      factors_[i] = scale.factor;
    }
  }

  void SearchIntegers(const float* values, const uint32_t* amaxes) {
    constexpr int64_t kLanes = kRegion / kChunk;
    Scale candidates[kIntegerCandidates][kMaxRegions];
    float factors[kIntegerCandidates * kSpanChunks], errors[kIntegerCandidates * kSpanChunks];
    for (int n = 0; n < kIntegerCandidates; ++n) {
      for (int64_t i = 0; i < regions_; ++i) {
        const Scale& scale = candidates[n][i] = Scale::For(amaxes[i], context_, n);
        for (int64_t chunk = i * kLanes; chunk < (i + 1) * kLanes; ++chunk) {
          factors[n * kSpanChunks + chunk] = scale.factor;
          if (context_.software)
            errors[n * kSpanChunks + chunk] = scale.Error(ChunkAt(values + chunk * kChunk));
        }
      }
    }
    if (!context_.software)
      steps_.integer_errors(values, regions_ * kLanes, Element::kLargest, factors, errors);
    for (int64_t i = 0; i < regions_; ++i) {
      float least = FloatFrom(kInfinityBits);
      for (int n = 0; n < kIntegerCandidates && finite_[i] != 0; ++n) {
        const Scale& scale = candidates[n][i];
        const float error = scale.Comparable(
            SumInPairs(errors + n * kSpanChunks + i * kLanes, kLanes), candidates[0][i]);
        if (error < least) least = error, stored_[i] = scale.stored, factors_[i] = scale.factor;
      }
    }
  }

  // A supplied amax cannot answer for a NaN, so the element's own code does.
  void MarkNonfinite(const float* values, int64_t count, uint8_t* codes) {
    uint32_t amax = 0;
    steps_.amax(values, count, kSpan, &amax);
    if (IsFinite(amax)) return;
    nonfinite_ = true;
    for (int64_t i = 0; i < count; ++i) {
      if (!IsFinite(MagnitudeBits(values[i]))) codes[i] = kE4m3Nan;
    }
  }

  const Steps& steps_;
  const Task& task_;
  const QuantizedPlanes planes_;
  const bool transposed_;
  const ScaleContext context_;
  const uint64_t row_stride_, column_stride_;
  int64_t regions_ = 0;
  bool all_finite_ = true;
  bool nonfinite_ = false;
  typename Scale::Stored stored_[kMaxRegions] = {};
  float factors_[kMaxRegions] = {};
  uint32_t finite_[kMaxRegions] = {};
};

template <class F>
bool QuantizeRowwise(const Steps& steps, DType dtype, const Task& task, const Tile& tile) {
  SpanWriter<F> writer(steps, task, /*transposed=*/false);
  alignas(64) float values[kSpan];
  const auto widen = [&](int64_t row, int64_t column, int64_t count) {
    steps.widen(dtype, task.values.At(row, column * SizeOf(dtype)), count, values);
    return values;
  };
  const auto store_codes = [&](int64_t row, int64_t column, int64_t count) {
    writer.StoreCodes(widen(row, column, count), row, column, count);
  };

  if constexpr (F::kRegionRows == kWhole) {
    const uint32_t amax = writer.tensor_amax();
    writer.SetScales(&amax, 1);
    ForEachSpan(tile, store_codes);
  } else if constexpr (F::kRegionColumns == kWhole) {
    for (int64_t row = tile.row; row < tile.row_end; ++row) {
      const Tile line{row, row + 1, tile.column, tile.column_end};
      const uint32_t amax = AmaxOfTile(steps, dtype, task, line);
      writer.SetScales(&amax, 1);
      writer.StoreScales(row, 0);
      ForEachSpan(line, store_codes);
    }
  } else if constexpr (constexpr int kRows = F::kRegionRows * F::kBlockRows; kRows > 1) {
    // The tile is at most one span wide.
    for (int64_t top = tile.row; top < tile.row_end; top += kRows) {
      writer.WriteBand(
          {top, std::min(top + kRows, tile.row_end), tile.column, tile.column_end},
          [&](int64_t row) { return widen(row, tile.column, tile.column_end - tile.column); });
    }
  } else {
    ForEachSpan(tile, [&](int64_t row, int64_t column, int64_t count) {
      writer.Write(widen(row, column, count), row, column, count);
    });
  }
  return writer.nonfinite();
}

template <class F>
bool QuantizeTransposed(const Steps& steps, DType dtype, const Task& task, const Tile& tile) {
  SpanWriter<F> writer(steps, task, /*transposed=*/true);
  const int64_t height = tile.row_end - tile.row;
  if (const uint32_t amax = writer.tensor_amax(); F::kRegionRows == kWhole)
    writer.SetScales(&amax, 1);
  ForEachStrip(steps, dtype, task, tile, [&](const Column* columns, int64_t first, int64_t count) {
    for (int64_t i = 0; i < count; i += F::kBlockRows) {
      if constexpr (F::kRegionRows == kWhole) {
        writer.StoreCodes(columns[i].values, first + i, tile.row, height);
      } else if constexpr (F::kBlockRows > 1) {
        writer.WriteBand(
            {first + i, first + std::min(i + F::kBlockRows, count), tile.row, tile.row_end},
            [&](int64_t row) { return columns[row - first].values; });
      } else {
        writer.Write(columns[i].values, first + i, tile.row, height);
      }
    }
  });
  return writer.nonfinite();
}

// Clears the tiles of swizzled scales that are partly padding: the last of each row of tiles, and
// the last row.
void ClearSwizzlePadding(const Plane& scale, int64_t rows, int64_t columns) {
  constexpr int64_t kTileBytes = int64_t{kSwizzleRows} * kSwizzleColumns;
  const int64_t down = CeilDiv<int64_t>(rows, kSwizzleRows);
  const int64_t across = CeilDiv<int64_t>(columns, kSwizzleColumns);
  for (int64_t row = 0; row < down && across > 0; ++row) {
    const int64_t first = (row + 1) * kSwizzleRows > rows ? 0 : columns / kSwizzleColumns;
    std::memset(scale.At(row, first * kTileBytes), 0, (across - first) * kTileBytes);
  }
}

void ClearPadding(const Plane& scale, ScaleLayout layout, int64_t rows, int64_t columns) {
  if (layout == ScaleLayout::kSwizzled) return ClearSwizzlePadding(scale, rows, columns);
  const int64_t lines = ScaleRows(layout, rows, columns);
  for (int64_t line = 0; line < lines && rows > 0; ++line) {
    const int64_t first = layout == ScaleLayout::kPackedE8m0 && line == lines - 1 ? 0 : rows;
    std::memset(scale.At(line, first * 4), 0, (RoundUp<int64_t>(rows, kColumnRows) - first) * 4);
  }
}

}  // namespace

void StartQuantize(const Kernel& kernel, const Task& task) {
  if (kernel.format.is<Fp8Tensor>()) {
    const ScaleContext context = ContextOf<Fp8Tensor>(task);
    const FloatScale scale = FloatScale::For(context.tensor_amax, context);
    for (uint8_t* to : {task.rowwise.scale.bytes, task.transposed.scale.bytes}) {
      if (to != nullptr) std::memcpy(to, &scale.stored, sizeof(scale.stored));
    }
  }
  if (task.layout == ScaleLayout::kPlain) return;
  const int64_t region = kernel.format->region_columns;
  if (kernel.orientation != Orientation::kTransposed)
    ClearPadding(task.rowwise.scale, task.layout, task.rows, CeilDiv(task.columns, region));
  if (kernel.orientation != Orientation::kRowwise)
    ClearPadding(task.transposed.scale, task.layout, task.columns, CeilDiv(task.rows, region));
}

bool QuantizeTile(const Steps& steps, const Kernel& kernel, const Task& task, const Tile& tile) {
  bool nonfinite = false;
  VisitFormat(kernel.format, [&]<class F>(F) {
    if (kernel.orientation != Orientation::kTransposed)
      nonfinite |= QuantizeRowwise<F>(steps, kernel.dtype, task, tile);
    if constexpr (F::kTransposes) {
      if (kernel.orientation != Orientation::kRowwise)
        nonfinite |= QuantizeTransposed<F>(steps, kernel.dtype, task, tile);
    }
  });
  return nonfinite;
}

}  // namespace quantd::cpu
