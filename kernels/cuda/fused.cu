// Chooses each fused cast's kernel.
#include "kernels/cuda/quantize_chunks.cuh"
#include "kernels/cuda/quantize_norms.cuh"
#include "kernels/cuda/quantize_row_blocks.cuh"

namespace quantd::cuda {
namespace {

template <class F, class Source>
KernelForm FormFrom(const Choice& choice) {
  using RowBlocks = QuantizeRowBlocks<F, Source, 2>;
  static_assert(RowBlocks::kColumns == kMaxHeldColumns);
  if constexpr (std::is_same_v<Source, NormSource<false>>) {
    // With no residual a thread has half the bytes in flight, unless it holds twice the chunks.
    using Wide = QuantizeRowBlocks<F, Source, 4, 4, 256>;
    if (choice.lone != nullptr && choice.large && choice.lone->columns >= Wide::kColumns / 2 &&
        choice.lone->columns <= Wide::kColumns)
      return LoneForm<Wide>();
  }
  if constexpr (Source::kNormalizes && !std::is_void_v<F>) {
    using Norms = QuantizeNorms<F, std::is_same_v<Source, NormSource<true>>>;
    if (choice.lone != nullptr && choice.large && Norms::Takes(*choice.lone))
      return Norms::Form(*choice.lone);
  }
  if constexpr (Source::kNormalizes || RowBlocks::Lanes() == 0) {
    return FormOf<RowBlocks>(choice);
  } else {
    if constexpr (FormatOf<F>()->swizzles()) {
      if (choice.lone != nullptr && choice.lone->swizzled())
        return LoneForm<QuantizeStrips<F, Source, 1, 8>>();
    }
    return FormOf<QuantizeByRow<F, Source, 1>>(choice);
  }
}

template <class F>
KernelForm FormInto(const Choice& choice) {
  if (choice.kernel.fused == FusedOp::kSiluMul) return FormFrom<F, SiluMulSource>(choice);
  if (choice.kernel.fused == FusedOp::kRmsNorm) return FormFrom<F, NormSource<false>>(choice);
  return FormFrom<F, NormSource<true>>(choice);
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
