// What the two Arm instruction sets share.
#pragma once

#include <arm_neon.h>

#define BS_VECTOR_BYTES 16
#define BS_VECTOR_REGISTERS 32
#include "kernels/cpu/micro/all.h"

namespace blocksparse::cpu {
namespace {

BS_INLINE Floats from_float16(HalfWords x) {
  return bit_cast<Floats>(vcvt_f32_f16(bit_cast<float16x4_t>(x)));
}
BS_INLINE Floats from_bfloat16(HalfWords x) {
  return bit_cast<Floats>(vmovl_u16(bit_cast<uint16x4_t>(x)) << 16);
}
BS_INLINE HalfWords to_float16(Floats x) {
  return bit_cast<HalfWords>(vcvt_f16_f32(bit_cast<float32x4_t>(x)));
}
BS_INLINE HalfWords to_bfloat16(Floats x) { return round_to_bfloat16(x); }
BS_INLINE uint32_t bits_of(Integers x) { return vaddvq_s32(x & Integers{1, 2, 4, 8}); }

}  // namespace
}  // namespace blocksparse::cpu
