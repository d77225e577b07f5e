// From a dot product to a score: the scale, the soft cap and ALiBi; and back to its weight.
//
// Scores are counted in bits, so that a weight is a power of 2. `Real` is float or a vector of
// them, and `Math` has a device's `tanh`, and `real` for integers.
#pragma once

#include "kernels/common/attention/biases.h"

namespace blocksparse {

// From a device's `exp2` and `quotient`. Relative error below 1e-6, near 0 too, where a large cap
// would magnify an absolute one.
template <class Math, class Real>
BS_INLINE Real tanh_of(Real x) {
  const Real square = x * x;
  const Real series =
      x + x * square *
              (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835))));
  const Real decay = Math::exp2((x < 0 ? x : -x) * (2 * kLog2E));
  const Real size = Math::quotient(1.f - decay, 1.f + decay);
  return square < 0.09f ? series : x < 0 ? -size : size;
}

template <class Real>
struct Score {
  Real in_bits;
  Real slope;  // of the capped score by the scaled one
};

// All options that change a score, beyond the scale. Null or 0 where one is off.
struct ScoreOptions {
  float softcap, softcap_inverse;
  const float* alibi_slopes;  // [heads]
  Biases biases;              // which a device looks up, and adds to what a ScoreRule gives

  // Both devices take a shorter way if this holds, and then never call a ScoreRule.
  BS_INLINE bool is_plain() const { return softcap == 0 && !has_biases(); }
  BS_INLINE bool has_biases() const { return alibi_slopes || biases.are_given(); }
};

// The scale and the options, for one head.
class ScoreRule {
 public:
  ScoreRule() = default;
  BS_INLINE ScoreRule(float scale, const ScoreOptions& options, int64_t head)
      : scale_(scale),
        softcap_(options.softcap),
        softcap_inverse_(options.softcap_inverse),
        alibi_(options.alibi_slopes ? options.alibi_slopes[head] : 0),
        is_plain_(options.is_plain()) {}

  BS_INLINE bool is_plain() const { return is_plain_; }
  BS_INLINE float plain_factor() const { return scale_ * kLog2E; }
  // The CPU has shorter forms for some sets of options.
  BS_INLINE float scale() const { return scale_; }
  BS_INLINE float softcap() const { return softcap_; }
  BS_INLINE bool has_slope() const { return alibi_ != 0; }

  // For a query at position i and a key at position j.
  template <class Math, class Real, class Index>
  BS_INLINE Score<Real> score(Real dot, Index i, int j) const {
    Real natural = dot * scale_, slope = Real{} + 1.f;
    if (softcap_ != 0) {
      const Real capped = Math::tanh(natural * softcap_inverse_);
      natural = capped * softcap_;
      slope = 1.f - capped * capped;
    }
    const Real distance = Math::real(i - j);
    return {(natural - alibi_ * (distance < 0 ? -distance : distance)) * kLog2E, slope};
  }

 private:
  float scale_, softcap_, softcap_inverse_, alibi_;
  bool is_plain_;
};

// What the backward kernel knows of a query: weight = 2^(score - lse_bits), and the gradient of its
// score is weight * (the weight's gradient - mean).
struct QueryStatistics {
  float lse_bits, mean;

  // For a query that sees no key or does not exist, so that its weights come out as 0.
  static BS_INLINE QueryStatistics blind() { return {kInfinity, 0}; }
  BS_INLINE bool is_blind() const { return lse_bits == kInfinity; }

  // A huge lse is rounded too coarsely for the weights to sum to 1, so the kernels divide them by
  // their own sum.
  BS_INLINE bool is_coarse() const { return (lse_bits > 1024 || lse_bits < -1024) && !is_blind(); }
  static BS_INLINE float correction(float sum_of_weights) {
    return sum_of_weights == 0 ? 0 : 1 / sum_of_weights;
  }

  // The exponent of a weight. A coarse lse can take it past 0, but must not make it overflow.
  template <class Real>
  static BS_INLINE Real exponent(Real score_bits, Real lse_bits) {
    constexpr float kMost = 8;
    const Real difference = score_bits - lse_bits;
    return difference > kMost ? Real{} + kMost : difference;
  }

  static BS_INLINE QueryStatistics of(float lse, float d_lse, float out_dot_d_out) {
    if (lse == -kInfinity) return blind();
    float bits = lse * kLog2E;
    // An lse this large may have been rounded up by so many bits that all weights would vanish, so
    // it is lowered a little.
    if (bits > 0x1p24f) bits *= 1 - 0x1p-21f;
    if (bits < -0x1p24f) bits *= 1 + 0x1p-21f;
    return {bits, out_dot_d_out - d_lse};
  }
};

}  // namespace blocksparse
