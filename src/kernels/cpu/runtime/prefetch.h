// Asks for memory before it is needed. No address need exist.
#pragma once

#include "kernels/common/core/types.h"

namespace blocksparse::cpu {

constexpr int kCacheLine = 64;

// The values are those of __builtin_prefetch.
enum class Cache { kL2 = 2, kL1 = 3 };

template <Cache kCache = Cache::kL2>
BS_INLINE void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 0,
                     static_cast<int>(kCache));
}

// All lines of the row that begins `start` bytes after `base`.
//
// Each line of a short row gets an instruction of its own. As a plain loop this cost up to 10% of a
// training step, probably since the hardware follows one instruction's stride past the row's end.
template <Cache kCache = Cache::kL2>
BS_INLINE void prefetch_row(const void* base, int64_t start, int64_t bytes) {
  constexpr int kUnrolled = 8 * kCacheLine;
  const int64_t into_line = (reinterpret_cast<uintptr_t>(base) + start) % kCacheLine;
  start -= into_line;
  for (bytes += into_line; bytes > 0; start += kUnrolled, bytes -= kUnrolled) {
    _Pragma("GCC unroll 8") for (int at = 0; at < kUnrolled; at += kCacheLine) {
      if (at >= bytes) return;
      prefetch<kCache>(base, start + at);
    }
  }
}

}  // namespace blocksparse::cpu
