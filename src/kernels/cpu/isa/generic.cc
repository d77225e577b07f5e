// Whatever the compiler's baseline has: SSE2 on x86-64.
#define BS_VECTOR_BYTES 16
#define BS_VECTOR_REGISTERS 16
#include "kernels/cpu/micro/all.h"

namespace blocksparse::cpu {
namespace {

// Neither conversion passes through a float32 denormal, which TensorFlow's threads flush to 0.
constexpr uint32_t kRebias = (127 - 15) << 23;
constexpr float kSmallestNormal = 0x1p-14f;

BS_INLINE Floats from_float16(HalfWords x) {
  const Words bits = __builtin_convertvector(x, Words), magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + kRebias;
  const Words tiny = bit_cast<Words>(bit_cast<Floats>(normal + (1 << 23)) - kSmallestNormal);
  const Words result = magnitude >= 0x7c00 ? normal + kRebias : magnitude < 0x400 ? tiny : normal;
  return bit_cast<Floats>(result | (bits & 0x8000) << 16);
}

BS_INLINE Floats from_bfloat16(HalfWords x) {
  return bit_cast<Floats>(__builtin_convertvector(x, Words) << 16);
}

BS_INLINE HalfWords to_float16(Floats x) {
  const Words bits = bit_cast<Words>(x), magnitude = bits & 0x7fffffff;
  const Floats size = bit_cast<Floats>(magnitude);
  const Words normal = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // The last bit of 1/2 is worth the smallest float16, so this sum rounds as float16 does.
  const Words tiny = bit_cast<Words>(size + 0.5f) & 0x7ff;
  const Words huge = size == size ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words result = size < kSmallestNormal ? tiny : size < 0x1p16f ? normal : huge;
  return __builtin_convertvector(result | ((bits >> 16) & 0x8000), HalfWords);
}

BS_INLINE HalfWords to_bfloat16(Floats x) { return round_to_bfloat16(x); }
BS_INLINE uint32_t bits_of(Integers x) { return (x[0] & 1) | (x[1] & 2) | (x[2] & 4) | (x[3] & 8); }

}  // namespace

constexpr Microkernels kGeneric = all_microkernels(&kScreenWith<FloatDigits>);

}  // namespace blocksparse::cpu
