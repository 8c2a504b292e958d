// Chooses each format's row-wise quantize kernel by the shape of its regions.
#include "kernels/cuda/quantize_chunks.cuh"
#include "kernels/cuda/quantize_regions.cuh"
#include "kernels/cuda/quantize_row_blocks.cuh"

namespace quantd::cuda {
namespace {

template <class F, DType kType>
KernelForm ChunksForm(const Choice& choice) {
  using Source = PlainSource<kType>;
  constexpr FormatInfo kInfo = FormatOf<F>().info();
  constexpr bool kLaidOut =
      kInfo.Has(ScaleLayout::kSwizzled) || kInfo.Has(ScaleLayout::kPackedE8m0);
  // A batch's blocks wait for their task first, and need more loads in flight to make up for it. So
  // does a large cast to under 8 bits, whose threads compute for longer.
  constexpr int kMore = kType == DType::kF32 ? 1 : 2;
  // FP4 is bound by arithmetic, of which a thread's chunks share the addressing.
  constexpr int kInStrip = F::Element::kStoredBits > 4 ? 1 : kMore * (kHasGlobalScale<F> ? 2 : 1);

  if constexpr (F::kRules[1] == Rule::kSearch) {
    using Searching = QuantizeChunks<F, kType, 1, true>;
    if (choice.kernel.format.rule == Rule::kSearch) {
      if (choice.lone != nullptr) return LoneForm<Searching>();
      if constexpr (kLaidOut) {
        return BatchForm<ByLayout<ScaleLayout::kPlain, Searching, QuantizeByRow<F, Source, 1>>>();
      } else {
        return BatchForm<Searching>();
      }
    }
  }
  if (choice.lone == nullptr) {
    using Plain = QuantizeChunks<F, kType, kMore>;
    if constexpr (kLaidOut) {
      using Other = QuantizeByRow<F, Source, kMore, Plain::kThreads>;
      return BatchForm<ByLayout<ScaleLayout::kPlain, Plain, Other>>();
    } else {
      return BatchForm<Plain>();
    }
  }
  if constexpr (kInfo.swizzles()) {
    if (choice.lone->swizzled()) {
      return choice.large ? LoneForm<QuantizeStrips<F, Source, kInStrip, 8>>()
                          : LoneForm<QuantizeStrips<F, Source, 1, 8>>();
    }
  }
  if constexpr (kInfo.Has(ScaleLayout::kPackedE8m0)) {
    if (choice.lone->layout != ScaleLayout::kPlain) return LoneForm<QuantizeByRow<F, Source, 1>>();
  }
  if constexpr (F::Element::kStoredBits < 8) {
    if (choice.large) return LoneForm<QuantizeChunks<F, kType, kMore>>();
  }
  return LoneForm<QuantizeChunks<F, kType, 1>>();
}

// A few long rows need more threads each than QuantizeRows has.
template <class F, DType kType>
KernelForm RowsForm(const Choice& choice) {
  const Task* lone = choice.lone;
  if (lone != nullptr && !choice.large && lone->rows <= 256 && lone->columns > 1024 &&
      lone->columns <= kMaxHeldColumns)
    return LoneForm<QuantizeRowBlocks<F, PlainSource<kType>, 2, kType == DType::kF32 ? 1 : 2>>();
  return FormOf<QuantizeRows<F, kType>>(choice);
}

}  // namespace

KernelForm QuantizeForm(const Choice& choice) {
  KernelForm form;
  VisitFormat(choice.kernel.format, [&]<class F>(F) {
    if constexpr (F::kBlockRows > 1) {
      form = TilesForm(choice);
    } else if constexpr (F::kRegionRows == kWhole) {
      form = FormFor<QuantizeTensor, F>(choice);
    } else if constexpr (F::kRegionColumns == kWhole) {
      form = ByType(choice, [&]<DType kType> { return RowsForm<F, kType>(choice); });
    } else if constexpr (F::kRegionRows > 1) {
      form = FormFor<QuantizeBlocks, F>(choice);
    } else if constexpr (F::kFbgemm) {
      form = FormFor<QuantizeInline, F>(choice);
    } else {
      form = ByType(choice, [&]<DType kType> { return ChunksForm<F, kType>(choice); });
    }
  });
  return form;
}

}  // namespace quantd::cuda
