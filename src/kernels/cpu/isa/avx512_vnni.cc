// The screen of `tolerance`, with AVX-512's dot products of bytes.
#include "kernels/cpu/isa/avx512.h"

namespace blocksparse::cpu {
namespace {

BS_INLINE HalfWords to_bfloat16(Floats x) { return round_to_bfloat16(x); }

struct DotBytes {
  using Sums = Integers;
  static constexpr int kPacking = 4, kLevels = 127, kKeyOffset = 128;

  static BS_INLINE Sums add(Sums sum, Sums keys, Sums queries) {
    // With the intrinsic, g++ 12 copies each sum to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(keys), "v"(queries));
    return sum;
  }
};

}  // namespace

constexpr ScreenKernels kVnniScreen = kScreenWith<DotBytes>;

}  // namespace blocksparse::cpu
