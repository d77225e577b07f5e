// From a dot product to a score: the scale, the soft cap and ALiBi; and back to its weight.
//
// `Real` is float or a vector of them. Scores are in bits, so that a weight is a power of 2.
#pragma once

#include "kernels/common/types.h"

namespace blocksparse {

// Relative error below 1e-6, near 0 too, where a large cap would magnify an absolute one.
template <class Real, class Exp2>
BS_INLINE Real tanh_of(Real x, Exp2 exp2) {
  const Real square = x * x;
  const Real series =
      x + x * square *
              (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835))));
  const Real decay = exp2((x < 0 ? x : -x) * (2 * kLog2E));
  const Real size = (1.f - decay) / (1.f + decay);
  return square < 0.09f ? series : x < 0 ? -size : size;
}

template <class Real>
struct Score {
  Real bits;
  Real slope;  // of the capped score by the scaled one
};

struct ScoreRule {
  float scale;
  float softcap;  // 0 for none
  float alibi;    // this head's slope

  BS_INLINE bool is_plain() const { return softcap == 0 && alibi == 0; }
  BS_INLINE float plain_factor() const { return scale * kLog2E; }

  // `distance` is i - j.
  template <class Real, class Exp2>
  BS_INLINE Score<Real> operator()(Real dot, Real distance, Exp2 exp2) const {
    Score<Real> score{dot * scale, Real{} + 1.f};
    if (softcap != 0) {
      const Real capped = tanh_of(score.bits * (1 / softcap), exp2);
      score = {capped * softcap, 1.f - capped * capped};
    }
    score.bits = (score.bits - alibi * (distance < 0 ? -distance : distance)) * kLog2E;
    return score;
  }
};

// What the backward pass knows of a query: weight = 2^(score - lse_bits), and the gradient of its
// score is weight * (the weight's gradient - mean).
struct QueryStatistics {
  float lse_bits, mean;

  // For a query that sees no key or does not exist, so that its weights come out as 0.
  static BS_INLINE QueryStatistics blind() { return {kInfinity, 0}; }
  BS_INLINE bool is_blind() const { return lse_bits == kInfinity; }

  // The exponent of a weight. Huge scores could take it far past 0, since the lse has been rounded.
  template <class Real>
  static BS_INLINE Real exponent(Real score_bits, Real lse_bits) {
    const Real difference = score_bits - lse_bits;
    return difference > 0 ? Real{} : difference;
  }

  static BS_INLINE QueryStatistics of(float lse, float d_lse, float out_dot_d_out) {
    return lse == -kInfinity ? blind() : QueryStatistics{lse * kLog2E, out_dot_d_out - d_lse};
  }
};

}  // namespace blocksparse
