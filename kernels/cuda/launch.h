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

// How one task is laid over thread blocks. Each kernel says what it keeps in `across`.
struct Grid {
  uint32_t blocks = 0;
  Divisor across;
  uint32_t rows = 0;
  // A row has `whole_chunks` chunks, then `tail` elements.
  uint32_t whole_chunks = 0;
  uint32_t tail = 0;
  uint32_t chunks = 0;
  // The blocks before those that only write the padding of swizzled scales.
  uint32_t work_blocks = 0;
  uint32_t lanes_log2 = 0;
  // The traffic-only kernel's.
  uint64_t share = 0;
};

struct PlannedTask {
  Task task;
  Grid grid;
  // It has whole chunks, in aligned buffers with no gaps, and no rare option. Each kernel has a
  // lean form for such tasks, which checks no address and often needs no row number.
  bool plain;
};

// Two rounds of a warp's 32 lanes find a block's task among this many.
inline constexpr int kMaxBatch = 1024;

// Tasks in device memory. Task i has the thread blocks from ends[i - 1] up to ends[i], and each of
// those runs `repeats` blocks of the task's grid, so that finding the task is a small part of it.
struct Batch {
  const PlannedTask* tasks;
  const uint32_t* ends;
  int count;
  uint32_t repeats;
};

struct KernelForm {
  const void* function = nullptr;
  Grid (*plan)(const Task&) = nullptr;
  int threads = 0;
  int shared_bytes = 0;
};

inline constexpr int64_t kLargeElements = int64_t{1} << 26;

// `one` and `large` take a plain task by value, and `many` takes any Batch.
struct KernelEntry {
  KernelForm one, large, many;
};

KernelEntry QuantizeEntry(const Kernel& kernel);
KernelEntry TransposeEntry(const Kernel& kernel);
KernelEntry DequantizeEntry(const Kernel& kernel);
// kAmax and kCompare.
KernelEntry ReduceEntry(const Kernel& kernel);
KernelEntry TrafficEntry(const Kernel& kernel);

}  // namespace quantd::cuda
