// AVX2 with FMA and F16C.
#include <immintrin.h>

#define BS_VECTOR_BYTES 32
#define BS_VECTOR_REGISTERS 16
#include "kernels/cpu/micro/all.h"

namespace blocksparse::cpu {
namespace {

BS_INLINE Floats from_float16(HalfWords x) { return _mm256_cvtph_ps(bit_cast<__m128i>(x)); }
BS_INLINE HalfWords to_float16(Floats x) {
  return bit_cast<HalfWords>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
BS_INLINE HalfWords to_bfloat16(Floats x) { return round_to_bfloat16(x); }

}  // namespace

constexpr Microkernels kAvx2 = all_microkernels();

}  // namespace blocksparse::cpu
