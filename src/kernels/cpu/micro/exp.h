// The exponential function.
#pragma once

#include "kernels/cpu/micro/vector.h"

namespace blocksparse::cpu {
namespace {

// 2^x for x up to 127, within 2e-7. Exactly 1 at 0, exactly 0 from -127 down, and NaN for NaN.
BS_INLINE Floats exp2(Floats x) {
  // Adding this rounds to a whole number, and leaves its biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  x = max(splat(-127), x);
  const Floats shifted = x + kRounder;
  const Floats f = x - (shifted - kRounder);  // from -1/2 to 1/2
  Floats power = f * 0.00132647274f + 0.00967151297f;
  power = power * f + 0.0555073375f;
  power = power * f + 0.240222421f;
  power = power * f + 0.693146978f;
  power = power * f + 1.0f;
  return power * bit_cast<Floats>(bit_cast<Words>(shifted) << 23);
}

BS_INLINE Floats exp(Floats x) { return exp2(x * kLog2E); }

}  // namespace
}  // namespace blocksparse::cpu
