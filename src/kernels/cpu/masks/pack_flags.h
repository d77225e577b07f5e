// From bytes to bits.
#pragma once

#include <cstring>

#include "kernels/common/sparsity/mask.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace blocksparse::cpu {

// A bit for each of up to 64 bytes: is it not 0? A whole block takes no longer than to fetch it.
inline uint64_t pack_flags(const uint8_t* bytes, int count) {
  uint64_t word = 0;
  int n = 0;
#ifdef __SSE2__
  for (; n + 16 <= count; n += 16) {
    const __m128i some = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes + n));
    const uint16_t bits = ~_mm_movemask_epi8(_mm_cmpeq_epi8(some, _mm_setzero_si128()));
    word |= uint64_t{bits} << n;
  }
#endif
  for (; n + 8 <= count; n += 8) {
    uint64_t eight;
    std::memcpy(&eight, bytes + n, sizeof eight);
    word |= uint64_t{flags_of_bytes(eight)} << n;
  }
  for (; n < count; ++n) word |= uint64_t{bytes[n] != 0} << n;
  return word;
}

}  // namespace blocksparse::cpu
