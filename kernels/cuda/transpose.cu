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
  return form;
}

}  // namespace quantd::cuda
