// The screen of `tolerance`, with the dot products of bytes that came with Armv8.2.
#include "kernels/cpu/isa/neon.h"

namespace blocksparse::cpu {
namespace {

struct DotBytes {
  using Sums = Integers;
  static constexpr int kPacking = 4, kLevels = 127, kKeyOffset = 0;

  static BS_INLINE Sums add(Sums sum, Sums keys, Sums queries) {
    return bit_cast<Sums>(vdotq_s32(bit_cast<int32x4_t>(sum), bit_cast<int8x16_t>(keys),
                                    bit_cast<int8x16_t>(queries)));
  }
};

}  // namespace

constexpr ScreenKernels kSdotScreen = kScreenWith<DotBytes>;

}  // namespace blocksparse::cpu
