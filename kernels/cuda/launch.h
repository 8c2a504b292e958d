// The CUDA kernels, as plain C++ sees them.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include <bit>
#include "kernels/task.h"

namespace quantd::cuda {

// Divides 32-bit numbers by a fixed one with a multiplication and a shift.
struct Divisor {
  uint32_t value = 1;
  // The reciprocal is (2^32 + magic) / 2^(32 + shift), rounded up.
  uint32_t magic = 1, shift = 0;

  static Divisor Of(int64_t value) {
    const auto nonzero = static_cast<uint32_t>(Max<int64_t>(value, 1));
    const uint32_t shift = std::bit_width(nonzero - 1);
    return {nonzero,
            static_cast<uint32_t>((((uint64_t{1} << shift) - nonzero) << 32) / nonzero + 1), shift};
  }

  QD_SHARED uint32_t Divide(uint32_t n) const {
    return static_cast<uint32_t>(((uint64_t{n} * magic >> 32) + n) >> shift);
  }
};

// How one task is laid over thread blocks. A kernel sets the fields that it reads.
struct Grid {
  uint32_t blocks = 0;
  // Of each block, for a kernel that takes any number.
  uint32_t threads = 0;
  uint32_t rows = 0;
  // A row has `whole_chunks` chunks, then `tail` elements.
  uint32_t whole_chunks = 0;
  uint32_t tail = 0;
  // The rows, and the chunks of a row, that the scales' layout has room for. The first is a
  // multiple of `row_step`.
  uint32_t padded_rows = 0, row_step = 1;
  Divisor row_chunks;
  // In the whole matrix.
  uint32_t chunks = 0;
  // A warp takes a strip, and a block a tile: the strips of a row, or the tiles of a band of rows.
  Divisor strips, band_tiles;
  // A band is 2^band_log2 tiles high, and 2^row_lanes_log2 threads share a row.
  uint32_t band_log2 = 0, row_lanes_log2 = 0;
  // All the tiles, and those of one block.
  uint32_t tiles = 0, turns = 0;
  // For each output, the bytes to the scales of the next tile down, of the next across, and of the
  // eighth row.
  struct ScaleSteps {
    uint32_t down, across, turn;
  } scale_steps[2] = {};
  // The blocks before those that only write the padding of scales.
  uint32_t work_blocks = 0;
  // The traffic-only kernel's.
  uint64_t share = 0;

  // Narrows a grid that takes rows in order to its first `count`.
  QD_SHARED void KeepRows(uint32_t count) {
    const uint32_t padded = RoundUp(count, row_step);
    blocks = CeilDiv<uint64_t>(uint64_t{blocks} * padded, padded_rows);
    rows = count, padded_rows = padded, chunks = padded * row_chunks.value;
  }
};

struct PlannedTask {
  Task task;
  Grid grid;
  // It has whole chunks, in aligned buffers with no gaps, and no rare option. Each kernel has a
  // lean form for such tasks, which checks no address and often needs no row number.
  bool lean;
};

// Two rounds of a warp's 32 lanes find a block's task among this many.
inline constexpr int kMaxBatch = 1024;

// Tasks in device memory. Task i has the thread blocks from ends[i - 1] up to ends[i], and each of
// those runs `repeats` blocks of the task's grid, so that finding the task is a small part of it.
// With a `count` of zero there is one task, in the kernel's arguments, and blockIdx.y is its
// expert.
struct Batch {
  const PlannedTask* tasks;
  const uint32_t* ends;
  int count;
  uint32_t repeats;
  int64_t expert_scale_rows;
};

inline constexpr int kMostSharedBytes = 64 << 10;

struct KernelForm {
  const void* function = nullptr;
  Grid (*plan)(const Task&) = nullptr;
  int threads = 0;
  int shared_bytes = 0;
  // Whether it takes its task by value, and no Batch.
  bool lone = false;
  uint32_t cluster = 1;
};

inline constexpr int64_t kLargeElements = int64_t{1} << 26;
// The longest row that a fused op's lean form takes.
inline constexpr int64_t kMaxHeldColumns = 32768;

// What a kernel's form is chosen by.
struct Choice {
  Kernel kernel;
  // The task, if it is alone and lean. Its form may then take it by value.
  const Task* lone = nullptr;
  bool large = false;
};

KernelForm QuantizeForm(const Choice& choice);
// kQuantize and kAmax.
KernelForm FusedForm(const Choice& choice);
// kQuantize and kCompare.
KernelForm CalibratedForm(const Choice& choice);
// Transposed output, and regions of several rows that each store the scale.
KernelForm TilesForm(const Choice& choice);
KernelForm DequantizeForm(const Choice& choice);
// kAmax and kCompare.
KernelForm ReduceForm(const Choice& choice);
KernelForm TrafficForm(const Choice& choice);

// Runs WriteGlobalScales.
cudaError_t StoreGlobalScale(const Task& task, float* to, cudaStream_t stream);

}  // namespace quantd::cuda
