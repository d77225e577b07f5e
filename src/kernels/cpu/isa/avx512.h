// What the two AVX-512 instruction sets share.
#pragma once

#include <immintrin.h>

#define BS_VECTOR_BYTES 64
#define BS_VECTOR_REGISTERS 32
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

}  // namespace
}  // namespace blocksparse::cpu
