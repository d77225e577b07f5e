// Advanced SIMD, which every 64-bit Arm processor has.
#include <arm_neon.h>

#define BS_VECTOR_BYTES 16
#define BS_VECTOR_REGISTERS 32
#include "kernels/cpu/micro/all.h"

namespace blocksparse::cpu {
namespace {

BS_INLINE Floats from_float16(HalfWords x) {
  return bit_cast<Floats>(vcvt_f32_f16(bit_cast<float16x4_t>(x)));
}
BS_INLINE HalfWords to_float16(Floats x) {
  return bit_cast<HalfWords>(vcvt_f16_f32(bit_cast<float32x4_t>(x)));
}
BS_INLINE HalfWords to_bfloat16(Floats x) { return round_to_bfloat16(x); }

}  // namespace

constexpr Microkernels kNeon = all_microkernels();

}  // namespace blocksparse::cpu
