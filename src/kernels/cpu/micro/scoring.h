// A ScoreRule for vectors, and its shorter forms for the usual sets of options.
//
// Each form maps (column, dot products, offset in the panel, key position) to a Score.
#pragma once

#include "kernels/cpu/micro/column.h"
#include "kernels/cpu/micro/exp.h"

namespace blocksparse::cpu {
namespace {

struct VectorMath {
  static BS_INLINE Floats tanh(Floats x) { return tanh_of_bits(x * kTanhBits); }
  static BS_INLINE Floats real(Integers x) { return __builtin_convertvector(x, Floats); }
};

struct PlainScoring {
  static constexpr bool kMayCap = false, kMayBias = false;
  float factor;

  BS_INLINE Score<Floats> operator()(const Column&, Floats dot, int64_t, int) const {
    return {dot * factor, splat(1)};
  }
};

struct CappedScoring {
  static constexpr bool kMayCap = true, kMayBias = false;
  float factor, cap_bits;

  BS_INLINE Score<Floats> operator()(const Column&, Floats dot, int64_t, int) const {
    const Floats capped = tanh_of_bits(dot * factor);
    return {capped * cap_bits, 1.f - capped * capped};
  }
};

struct BiasedScoring {
  static constexpr bool kMayCap = false, kMayBias = true;
  float factor;
  const float* biases;

  BS_INLINE Score<Floats> operator()(const Column&, Floats dot, int64_t at, int) const {
    return {with_bias(dot * factor, load(biases + at)), splat(1)};
  }
};

struct AnyScoring {
  static constexpr bool kMayCap = true, kMayBias = true;
  const float* biases;

  BS_INLINE Score<Floats> operator()(const Column& column, Floats dot, int64_t at, int key) const {
    const ScorePanel& panel = column.panel;
    Score<Floats> score = panel.rule.score<VectorMath>(dot, column.tokens, key_token(panel, key));
    if (biases) score.in_bits = with_bias(score.in_bits, load(biases + at));
    return score;
  }
};

// Calls `body` with the shortest form. `biases` is null or has the panel's shape.
template <class Body>
BS_INLINE void with_scoring(const ScoreRule& rule, const float* biases, Body body) {
  if (rule.is_plain()) return body(PlainScoring{rule.plain_factor()});
  if (!rule.has_slope() && rule.softcap() == 0 && biases)
    return body(BiasedScoring{rule.plain_factor(), biases});
  if (!rule.has_slope() && rule.softcap() != 0 && !biases) {
    // An extreme scale over an extreme cap may not fit one float.
    const float factor = double{rule.scale()} * kTanhBits / rule.softcap();
    if (__builtin_isnormal(factor)) return body(CappedScoring{factor, rule.softcap() * kLog2E});
  }
  body(AnyScoring{biases});
}

}  // namespace
}  // namespace blocksparse::cpu
