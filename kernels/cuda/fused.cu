// Chooses each fused cast's kernel.
#include "kernels/cuda/quantize_chunks.cuh"
#include "kernels/cuda/quantize_norms.cuh"
#include "kernels/cuda/quantize_row_blocks.cuh"

namespace quantd::cuda {
namespace {

// For a BF16 task that is alone and lean.
template <class F, class O>
KernelForm SpecialForm(const Task& task, bool large) {
  using Source = SourceOf<O, DType::kBf16>;
  if constexpr (O::kNormalizes && !O::kAdds) {
    // With no residual a thread has half the bytes in flight, unless it holds twice the chunks.
    using Wide = QuantizeRowBlocks<F, Source, 4, 4, 256>;
    if (large && task.columns >= Wide::kColumns / 2 && task.columns <= Wide::kColumns)
      return LoneForm<Wide>();
  }
  if constexpr (std::is_void_v<F>) {
    return {};
  } else if constexpr (O::kNormalizes) {
    using Norms = QuantizeNorms<F, O::kAdds>;
    if (large && Norms::Takes(task)) return Norms::Form(task);
  } else if constexpr (O::kResultRuns > 1 && F::kRegionColumns != kWhole) {
    using Plain = QuantizeRuns<F, Source, true>;
    using Any = QuantizeRuns<F, Source, false>;
    if (Plain::Takes(task)) return LoneForm<Plain>();
    if (Any::Takes(task)) return LoneForm<Any>();
  } else if constexpr (FormatOf<F>()->swizzles()) {
    if (task.swizzled()) return LoneForm<QuantizeStrips<F, Source, 1, 8>>();
  }
  return {};
}

template <class F, class Source>
auto UsualBody() {
  using RowBlocks = QuantizeRowBlocks<F, Source, 2>;
  static_assert(RowBlocks::kColumns == kMaxHeldColumns);
  if constexpr (Source::kNormalizes || RowBlocks::Lanes() == 0) {
    return RowBlocks{};
  } else {
    return QuantizeByRow<F, Source, 1>{};
  }
}

template <class F, class O, DType kType>
using Usual = decltype(UsualBody<F, SourceOf<O, kType>>());

template <class F>
KernelForm FormInto(const Choice& choice) {
  KernelForm form;
  VisitFusedOp(choice.kernel.fused, [&]<class O>(O) {
    if (choice.kernel.dtype == DType::kF16) {
      // Few models use F16, so it has only the form that takes any task.
      form = BatchForm<Usual<F, O, DType::kF16>>();
      return;
    }
    if (choice.lone != nullptr) form = SpecialForm<F, O>(*choice.lone, choice.large);
    if (form.function == nullptr) form = FormOf<Usual<F, O, DType::kBf16>>(choice);
  });
  return form;
}

}  // namespace

KernelForm FusedForm(const Choice& choice) {
  if (choice.kernel.op == Op::kAmax) return FormInto<void>(choice);
  KernelForm form;
  VisitFormat(choice.kernel.format, [&]<class F>(F) {
    if constexpr (F::kFuses) form = FormInto<F>(choice);
  });
  return form;
}

}  // namespace quantd::cuda
