// Stores that go past the caches, for rows that lie far apart in a large output: a plain store
// would first wait for each line to be read.
#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "kernels/common/core/types.h"

namespace blocksparse::cpu {

#if defined(__x86_64__)
constexpr bool kCanStream = true;
constexpr int kStreamedBytes = 16;

// Both addresses are multiples of kStreamedBytes.
BS_INLINE void stream(void* to, const void* from) {
  _mm_stream_ps(static_cast<float*>(to), _mm_load_ps(static_cast<const float*>(from)));
}
// Before another thread may read them.
BS_INLINE void finish_streaming() { _mm_sfence(); }
#else
constexpr bool kCanStream = false;
constexpr int kStreamedBytes = 16;

BS_INLINE void stream(void* to, const void* from) { __builtin_memcpy(to, from, kStreamedBytes); }
BS_INLINE void finish_streaming() {}
#endif

}  // namespace blocksparse::cpu
