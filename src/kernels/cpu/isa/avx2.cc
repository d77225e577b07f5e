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
BS_INLINE uint32_t bits_of(Integers x) { return _mm256_movemask_ps(bit_cast<Floats>(x)); }

// The sum of two products saturates at 16 bits, so the queries' digits have only 7.
struct PairedBytes {
  using Sums = Integers;
  static constexpr int kPacking = 4, kLevels = 63, kKeyOffset = 128;

  static BS_INLINE Sums add(Sums sum, Sums keys, Sums queries) {
    const __m256i pairs = _mm256_maddubs_epi16(bit_cast<__m256i>(keys), bit_cast<__m256i>(queries));
    const __m256i fours = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    return sum + bit_cast<Sums>(fours);
  }
};

}  // namespace

constexpr Microkernels kAvx2 = all_microkernels(&kScreenWith<PairedBytes>);

}  // namespace blocksparse::cpu
