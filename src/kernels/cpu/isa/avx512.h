// What the AVX-512 instruction sets share.
#pragma once

#include <immintrin.h>

#define BS_VECTOR_BYTES 64
#define BS_VECTOR_REGISTERS 32
#define BS_SCALES_BY_POWERS
#include "kernels/cpu/isa/paired_bytes.h"
#include "kernels/cpu/micro/all.h"

namespace blocksparse::cpu {
namespace {

// The forms without a mask make g++ 12 warn about its own header.
constexpr __mmask16 kEveryLane = 0xffff;

BS_INLINE Floats from_float16(HalfWords x) {
  return _mm512_maskz_cvtph_ps(kEveryLane, bit_cast<__m256i>(x));
}
BS_INLINE Floats from_bfloat16(HalfWords x) {
  return bit_cast<Floats>(
      bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(kEveryLane, bit_cast<__m256i>(x))) << 16);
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

}  // namespace
}  // namespace blocksparse::cpu
