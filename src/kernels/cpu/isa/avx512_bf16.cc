// AVX-512 with the bfloat16 instructions, which take denormals for 0.
#include "kernels/cpu/isa/avx512.h"

namespace blocksparse::cpu {
namespace {

BS_INLINE HalfWords to_bfloat16(Floats x) { return bit_cast<HalfWords>(_mm512_cvtneps_pbh(x)); }

}  // namespace

constexpr Microkernels kAvx512Bf16 = kAll;

}  // namespace blocksparse::cpu
