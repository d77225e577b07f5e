// Advanced SIMD, which every 64-bit Arm processor has.
#include "kernels/cpu/isa/neon.h"

namespace blocksparse::cpu {

constexpr Microkernels kNeon = all_microkernels(&kScreenWith<FloatDigits>);

}  // namespace blocksparse::cpu
