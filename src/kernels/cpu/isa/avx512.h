// What the AVX-512 instruction sets share.
#pragma once

#include <immintrin.h>

#define BS_VECTOR_BYTES 64
#define BS_VECTOR_REGISTERS 32
#define BS_SCALES_BY_POWERS
#include "kernels/cpu/micro/all.h"

namespace blocksparse::cpu {
namespace {

// The forms without a mask make g++ 12 warn about its own header.
constexpr __mmask16 kEveryLane = 0xffff;

BS_INLINE Floats from_float16(HalfWords x) {
  return _mm512_maskz_cvtph_ps(kEveryLane, bit_cast<__m256i>(x));
}
BS_INLINE HalfWords to_float16(Floats x) {
  return bit_cast<HalfWords>(_mm512_maskz_cvtps_ph(kEveryLane, x, _MM_FROUND_TO_NEAREST_INT));
}
BS_INLINE uint32_t bits_of(Integers x) { return _mm512_movepi32_mask(bit_cast<__m512i>(x)); }

BS_INLINE Floats nearest_whole(Floats x) {
  return _mm512_maskz_roundscale_ps(kEveryLane, x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
BS_INLINE Floats scaled_by_power(Floats x, Floats n) {
  return _mm512_maskz_scalef_ps(kEveryLane, x, n);
}

// The sum of two products saturates at 16 bits, so the queries' digits have only 7.
struct PairedBytes {
  using Sums = Integers;
  static constexpr int kPacking = 4, kLevels = 63, kKeyOffset = 128;

  static BS_INLINE Sums add(Sums sum, Sums keys, Sums queries) {
    const __m512i pairs = _mm512_maddubs_epi16(bit_cast<__m512i>(keys), bit_cast<__m512i>(queries));
    const __m512i fours = _mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
    return sum + bit_cast<Sums>(fours);
  }
};

}  // namespace
}  // namespace blocksparse::cpu
