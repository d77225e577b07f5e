// AVX-512 F, BW, DQ and VL.
#include "kernels/cpu/isa/avx512.h"

namespace blocksparse::cpu {
namespace {

BS_INLINE HalfWords to_bfloat16(Floats x) { return round_to_bfloat16(x); }

}  // namespace

constexpr Microkernels kAvx512 = all_microkernels(&kScreenWith<PairedBytes>);

}  // namespace blocksparse::cpu
