// AVX2 with FMA and F16C.
#include <immintrin.h>

#define BS_VECTOR_BYTES 32
#define BS_VECTOR_REGISTERS 16
#include "kernels/cpu/isa/paired_bytes.h"
#include "kernels/cpu/micro/all.h"

namespace blocksparse::cpu {
namespace {

BS_INLINE Floats from_float16(HalfWords x) { return _mm256_cvtph_ps(bit_cast<__m128i>(x)); }
BS_INLINE Floats from_bfloat16(HalfWords x) {
  return bit_cast<Floats>(bit_cast<Words>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(x))) << 16);
}
BS_INLINE HalfWords to_float16(Floats x) {
  return bit_cast<HalfWords>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
BS_INLINE HalfWords to_bfloat16(Floats x) { return round_to_bfloat16(x); }
BS_INLINE uint32_t bits_of(Integers x) { return _mm256_movemask_ps(bit_cast<Floats>(x)); }

}  // namespace

constexpr Microkernels kAvx2 = all_microkernels(&kScreenWith<PairedBytes>);

}  // namespace blocksparse::cpu
