// AVX-512 with the bfloat16 instructions, which take denormals for 0.
#include "kernels/cpu/isa/avx512.h"
// After the header that sets the vector type up.
#include "kernels/cpu/micro/pairs.h"

namespace blocksparse::cpu {
namespace {

BS_INLINE HalfWords to_bfloat16(Floats x) { return bit_cast<HalfWords>(_mm512_cvtneps_pbh(x)); }

BS_INLINE Floats pair_neighbors(Floats a, Floats b) {
  return bit_cast<Floats>(_mm512_cvtne2ps_pbh(b, a));
}

BS_INLINE Floats pair_lanes(Floats a, Floats b) {
  const Words sources = lane_numbers(Lanes{}) * 0x10001 + (kLanes << 16);
  return bit_cast<Floats>(_mm512_permutexvar_epi16(bit_cast<__m512i>(sources),
                                                   bit_cast<__m512i>(pair_neighbors(a, b))));
}

struct DotPairs {
  static BS_INLINE Floats add(Floats sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
  }
};

constexpr Arithmetic kPairs =
    arithmetic_of<DotPairs, BFloat16>(load_pairs_along, load_pairs_across, load_pairs_transposed);

}  // namespace

constexpr Microkernels kAvx512Bf16 =
    decoding_in_pairs<DotPairs>(all_microkernels(&kScreenWith<PairedBytes>, kPairs));

}  // namespace blocksparse::cpu
