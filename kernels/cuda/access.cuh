// Loads and stores at any address: one wide access where the address allows it, and a slow path
// for the rest. No byte outside the given range is touched.
#pragma once

#include <cstdint>

namespace quantd::cuda {

// Up to 16 bytes, of which a shorter access uses the first.
using Vector = uint4;

static __device__ __noinline__ Vector LoadSlowly(const uint8_t* from, int bytes) {
  uint32_t word[4] = {};
  if ((reinterpret_cast<uintptr_t>(from) | bytes) % 2 == 0) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (2 * i < bytes)
        word[i / 2] |= __ldg(reinterpret_cast<const uint16_t*>(from) + i) << (i % 2 * 16);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i < bytes) word[i / 4] |= __ldg(from + i) << (i % 4 * 8);
    }
  }
  return {word[0], word[1], word[2], word[3]};
}

static __device__ __noinline__ void StoreSlowly(uint8_t* to, Vector vector, int bytes) {
  const uint32_t word[4] = {vector.x, vector.y, vector.z, vector.w};
  if ((reinterpret_cast<uintptr_t>(to) | bytes) % 4 == 0) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (4 * i < bytes) reinterpret_cast<uint32_t*>(to)[i] = word[i];
    }
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i < bytes) to[i] = word[i / 4] >> (i % 4 * 8);
    }
  }
}

template <int kBytes>
__device__ __forceinline__ bool IsAligned(const void* address) {
  return static_cast<uint32_t>(reinterpret_cast<uintptr_t>(address)) % kBytes == 0;
}

template <int kBytes>
__device__ __forceinline__ Vector LoadAligned(const uint8_t* from) {
  if constexpr (kBytes == 16) {
    return __ldg(reinterpret_cast<const uint4*>(from));
  } else if constexpr (kBytes == 8) {
    const uint2 pair = __ldg(reinterpret_cast<const uint2*>(from));
    return {pair.x, pair.y};
  } else if constexpr (kBytes == 4) {
    return {__ldg(reinterpret_cast<const uint32_t*>(from))};
  } else if constexpr (kBytes == 2) {
    return {__ldg(reinterpret_cast<const uint16_t*>(from))};
  } else {
    // With __ldg the compiler widens the byte at once, and so waits for it before the next load.
    uint32_t byte;
    asm("ld.global.nc.u8 %0, [%1];" : "=r"(byte) : "l"(from));
    return {byte};
  }
}

template <int kBytes>
__device__ __forceinline__ void StoreAligned(uint8_t* to, Vector vector) {
  if constexpr (kBytes == 16) {
    *reinterpret_cast<uint4*>(to) = vector;
  } else if constexpr (kBytes == 8) {
    *reinterpret_cast<uint2*>(to) = {vector.x, vector.y};
  } else if constexpr (kBytes == 4) {
    *reinterpret_cast<uint32_t*>(to) = vector.x;
  } else {
    static_assert(kBytes == 1);
    *to = vector.x;
  }
}

// For a few bytes whose neighbours other blocks will write. L2 is asked to keep their line, which
// would otherwise go to memory in pieces.
template <class Word>
__device__ __forceinline__ void StoreScattered(uint8_t* to, Word word) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  const uint32_t bits = word;
  if constexpr (sizeof(Word) == 1) {
    asm volatile("st.global.L2::cache_hint.u8 [%0], %1, %2;" ::"l"(to), "r"(bits), "l"(policy));
  } else if constexpr (sizeof(Word) == 2) {
    asm volatile("st.global.L2::cache_hint.u16 [%0], %1, %2;" ::"l"(to), "r"(bits), "l"(policy));
  } else {
    asm volatile("st.global.L2::cache_hint.u32 [%0], %1, %2;" ::"l"(to), "r"(bits), "l"(policy));
  }
}

// Begins a copy to shared memory that holds no register. Unless `inside`, it reads nothing and
// writes zeros.
template <int kBytes>
__device__ __forceinline__ void CopyAsync(void* to, const void* from, bool inside) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(inside ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from),
                 "n"(kBytes), "r"(inside ? kBytes : 0)
                 : "memory");
  }
}

__device__ __forceinline__ void PrefetchToL2(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// This thread's.
__device__ __forceinline__ void AwaitCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The first `bytes` of `kBytes`, and zeros after them. Without kGeneral that is all of them, at an
// aligned address.
template <int kBytes, bool kGeneral>
__device__ __forceinline__ Vector Load(const uint8_t* from, int bytes = kBytes) {
  if (!kGeneral || (bytes == kBytes && IsAligned<kBytes>(from))) return LoadAligned<kBytes>(from);
  return LoadSlowly(from, bytes);
}

template <int kBytes, bool kGeneral>
__device__ __forceinline__ void Store(uint8_t* to, Vector vector, int bytes = kBytes) {
  if (!kGeneral || (bytes == kBytes && IsAligned<kBytes>(to))) {
    StoreAligned<kBytes>(to, vector);
  } else {
    StoreSlowly(to, vector, bytes);
  }
}

}  // namespace quantd::cuda
