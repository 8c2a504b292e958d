#include "kernels/cuda/quantize_tiles.cuh"

namespace quantd::cuda {

KernelForm TilesForm(const Choice& choice) {
  KernelForm form;
  VisitFormat(choice.kernel.format, [&]<class F>(F) {
    if constexpr (F::kTransposes) {
      form = ByType(choice, [&]<DType kType> {
        using Tiles = QuantizeTiles<F, kType>;
        using Lone = std::conditional_t<kType == DType::kF32, Tiles, QuantizeQuarters<F, kType>>;
        return choice.lone == nullptr ? BatchForm<Tiles>() : LoneForm<Lone>();
      });
    }
  });
  // With few tiles, clusters leave multiprocessors idle.
  if (choice.lone != nullptr && choice.lone->rows * choice.lone->columns < 1 << 24)
    form.cluster = 1;
  return form;
}

}  // namespace quantd::cuda
