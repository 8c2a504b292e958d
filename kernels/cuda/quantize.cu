// Chooses each format's row-wise quantize kernel by the shape of its regions.
#include "kernels/cuda/quantize_chunks.cuh"
#include "kernels/cuda/quantize_regions.cuh"

namespace quantd::cuda {

KernelEntry QuantizeEntry(const Kernel& kernel) {
  KernelEntry entry;
  VisitFormat(kernel.format, [&]<class F>(F) {
    if constexpr (F::kRegionRows == kWhole) {
      entry = EntryFor<QuantizeTensor, F>(kernel.dtype);
    } else if constexpr (F::kRegionColumns == kWhole) {
      entry = EntryFor<QuantizeRows, F>(kernel.dtype);
    } else if constexpr (F::kRegionRows > 1) {
      entry = EntryFor<QuantizeBlocks, F>(kernel.dtype);
    } else if constexpr (F::kFbgemm) {
      entry = EntryFor<QuantizeInline, F>(kernel.dtype);
    } else {
      entry = EntryFor<QuantizeChunks, F>(kernel.dtype);
    }
  });
  return entry;
}

}  // namespace quantd::cuda
