// The kernel in which a thread block holds one row: for a norm into any format, and for any source
// into fp8-row. With a format of void it only finds the amax.
#pragma once

#include "kernels/cuda/encode.cuh"
#include "kernels/cuda/sources.cuh"

namespace quantd::cuda {

// A block has as many threads as its row needs. What they cannot hold is computed again for each
// pass, and a lean task has no such chunk.
template <class F, class Source, int kHeld, int kBlocks = 1, int kMostThreads = 1024>
struct QuantizeRowBlocks : BodyDefaults {
  static constexpr bool kSharesMemory = true;
  static constexpr int kThreads = kMostThreads, kMinBlocks = kBlocks;
  // The longest row of a lean task.
  static constexpr int64_t kColumns = int64_t{kThreads} * kHeld * kChunk;
  using Values = typename Source::Values;

  static constexpr int Lanes() {
    if constexpr (std::is_void_v<F>) {
      return 0;
    } else {
      return F::kRegionColumns / kChunk;
    }
  }

  static Grid Plan(const Task& task) {
    // With fewer chunks than this, more threads make the wait shorter.
    constexpr int64_t kFullGrid = 1 << 18;
    Grid grid = GridOfRows(task, Max(Lanes(), 1), Lanes() == 0 ? ScaleLayout::kPlain : task.layout);
    const uint32_t held = grid.chunks >= kFullGrid ? kHeld : 1;
    grid.threads = Min<uint32_t>(RoundUp(CeilDiv(grid.row_chunks.value, held), 32U), kThreads);
    grid.blocks = Lanes() == 0 || grid.chunks > 0 ? grid.padded_rows : 0;
    return grid;
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t row) {
    using At = Position<kGeneral>;
    const auto at = [&](uint32_t turn) {
      return At::At(grid, row, turn * blockDim.x + threadIdx.x);
    };
    // Whole warps take each turn.
    const auto takes = [&](uint32_t turn) {
      return (at(turn).chunk & ~31U) < grid.row_chunks.value;
    };
    if constexpr (Lanes() > 0) {
      if (row >= grid.rows) {
        const Encoder<F, kGeneral> encoder(task, task.layout);
        for (uint32_t i = threadIdx.x; i < grid.row_chunks.value / Lanes(); i += blockDim.x)
          encoder.StoreScale(0, row, i);
        return;
      }
    }

    typename Source::Raw raw[kHeld];
    Values held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) raw[i] = Source::Load(task, at(i));
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      held[i] = Source::kNormalizes || takes(i) ? Source::Finish(task, raw[i], at(i)) : Values{};
    const auto again = [&](At place) {
      return Source::Finish(task, Source::Load(task, place), place);
    };
    // Calls `visit` with each of this thread's chunks. `make` gives those that are not held.
    const auto for_each = [&](const auto& make, const auto& visit) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (takes(i)) visit(held[i], at(i));
      }
#pragma unroll 1
      for (uint32_t i = kHeld; kGeneral && takes(i); ++i) visit(make(at(i)), at(i));
    };

    [[maybe_unused]] float r = 0;
    if constexpr (Source::kNormalizes) {
      __shared__ float segments[kMaxSegments];
      const auto note = [&](float sum, uint32_t turn) {
        if (threadIdx.x % 32 == 0 && takes(turn)) segments[at(turn).chunk / kSegmentChunks] = sum;
      };
      // With no branch between them, the held chunks' sums overlap.
      float sums[kHeld];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) sums[i] = LaneSum<kSegmentChunks>(Source::Squares(held[i]));
#pragma unroll
      for (int i = 0; i < kHeld; ++i) note(sums[i], i);
#pragma unroll 1
      for (uint32_t i = kHeld; kGeneral && takes(i); ++i)
        note(LaneSum<kSegmentChunks>(Source::Squares(again(at(i)))), i);
      // The weights arrive during the wait, if there are registers for them.
      constexpr int kEarly = kHeld <= 2 && !kGeneral ? kHeld : 0;
      typename Source::template Weights<kGeneral> weights[kHeld];
#pragma unroll
      for (int i = 0; i < kEarly; ++i) weights[i] = Source::LoadWeights(task, at(i));
      __syncthreads();
      float sum = 0;
      for (uint32_t i = threadIdx.x % 32; i * kSegmentChunks < grid.row_chunks.value; i += 32)
        sum += segments[i];
      r = ReciprocalRms(LaneSum<32>(sum),
                        static_cast<float>(grid.whole_chunks * kChunk + grid.tail),
                        task.fused.epsilon);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (i >= kEarly) weights[i] = Source::LoadWeights(task, at(i));
        held[i] = Source::Normalize(task, held[i], weights[i], r);
      }
    }
    const auto result = [&](At place) {
      if constexpr (Source::kNormalizes) {
        return Source::Normalize(task, again(place), Source::LoadWeights(task, place), r);
      } else {
        return again(place);
      }
    };

    if constexpr (Lanes() > 0) {
      const Encoder<F, kGeneral> encoder(task, task.layout);
      for_each(result, [&](const Values& values, At place) {
        encoder.Write(Keeping<Source>(task, values, place), place, place.InLayout(grid));
      });
    } else {
      uint32_t amax = 0;
      for_each(result, [&](const Values& values, At place) {
        if (place.count > 0) amax = Max(amax, values.Amax());
      });
      amax = BlockMax(amax);
      if constexpr (std::is_void_v<F>) {
        if (threadIdx.x == 0) RaiseAmax(task.amaxes(), amax);
      } else {
        const Encoder<F, kGeneral> encoder(task);
        const auto scale = encoder.ScaleFor(amax);
        if (threadIdx.x == 0) encoder.StoreScale(scale.stored, row, 0);
        for_each(result, [&](const Values& values, At place) {
          if (place.count > 0)
            encoder.StoreCodes(encoder.Encode(Keeping<Source>(task, values, place), scale, place),
                               place);
        });
      }
    }
  }
};

}  // namespace quantd::cuda
