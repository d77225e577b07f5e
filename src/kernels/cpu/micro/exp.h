// The exponential function, and the hyperbolic tangent.
#pragma once

#include "kernels/cpu/micro/vector.h"

namespace blocksparse::cpu {
namespace {

// 2^x as 2^n 2^rest, for the whole number n that is nearest to x. 2^n is 0 from -127 down.
class PortablePower {
 public:
  // For x from -127 to 127.
  BS_INLINE explicit PortablePower(Floats x)
      : shifted_(x + kRounder), rest_(x - (shifted_ - kRounder)) {}
  // For x up to 127.
  static BS_INLINE PortablePower of(Floats x) {
    return PortablePower(max(in_register(splat(-127)), x));
  }

  BS_INLINE Floats rest() const { return rest_; }  // from -1/2 to 1/2
  BS_INLINE Floats whole() const { return bit_cast<Floats>(bit_cast<Words>(shifted_) << 23); }
  BS_INLINE Floats whole_times(Floats factor) const { return factor * whole(); }

 private:
  // Adding this rounds to a whole number, and leaves its biased exponent in the low bits.
  static constexpr float kRounder = 0x1.8p23f + 127;
  Floats shifted_, rest_;
};

#ifdef BS_SCALES_BY_POWERS
// An instruction set that has them defines these.
BS_INLINE Floats nearest_whole(Floats x);
// x 2^n. That is 0 if n is -inf, even if x is NaN.
BS_INLINE Floats scaled_by_power(Floats x, Floats n);

struct Power {
  static BS_INLINE Power of(Floats x) { return {x, nearest_whole(x)}; }
  BS_INLINE Floats rest() const { return x - n; }
  BS_INLINE Floats whole_times(Floats factor) const { return scaled_by_power(factor, n); }

  Floats x, n;
};
#else
using Power = PortablePower;
#endif

// 2^x for x up to 127. Exactly 1 at 0, exactly 0 from -127 down, and NaN for NaN. It is within
// 2e-7, or within 3e-6 for a result that will be rounded to bfloat16.
template <class RoundedTo = float>
BS_INLINE Floats exp2(Floats x) {
  const Power power = Power::of(x);
  const Floats f = power.rest();
  if constexpr (std::is_same_v<RoundedTo, BFloat16>) {
    return power.whole_times(
        polynomial(f, 1.f, 0.693124175f, 0.240240991f, 0.0559064671f, 0.00958286971f));
  }
  return power.whole_times(polynomial(f, 1.f, 0.693146978f, 0.240222421f, 0.0555073375f,
                                      0.00967151297f, 0.00132647274f));
}

BS_INLINE Floats exp(Floats x) { return exp2(x * kLog2E); }

// tanh(x) is (2^z - 1) / (2^z + 1) for z = x times this.
constexpr float kTanhBits = 2 * kLog2E;

// (2^z - 1) / (2^z + 1), by the addition theorem of tanh for the whole part of z and the rest.
// The relative error is below 3e-7, near 0 too, where a large cap would magnify an absolute one.
// Exactly 1 or -1 far from 0, and NaN for NaN.
BS_INLINE Floats tanh_of_bits(Floats z) {
  constexpr float kSaturated = 32;
  const PortablePower power(
      min(in_register(splat(kSaturated)), max(in_register(splat(-kSaturated)), z)));
  const Floats f = power.rest(), below = power.whole() - 1, above = power.whole() + 1;
  const Floats of_rest = f * polynomial(f * f, 0.346573591f, -0.0138751864f, 0.000655600976f);
  return (below + above * of_rest) / (above + below * of_rest);
}

}  // namespace
}  // namespace blocksparse::cpu
