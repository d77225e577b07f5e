// One query's softmax over some of its keys, for host and device code alike.
//
//   weight = base^(score - top)      sum = the sum of the weights      lse = ln(base^top sum)
//
// The caller keeps the weighted sum of the values, and scales it by the factors that it gets here.
#pragma once

#include <math.h>

#include "kernels/common/core/types.h"

namespace blocksparse {

// The kernels count scores in bits. A stored lse is a natural logarithm, and a large one would lose
// accuracy if it were converted.
enum class Base { kTwo, kE };

template <Base kBase = Base::kTwo>
struct SoftmaxState {
  float top = -kInfinity, sum = 0;  // before any key

  // A finished result counts as one key, whose score is its lse and whose value is its output.
  static BS_INLINE SoftmaxState of_lse(float lse) {
    static_assert(kBase == Base::kE);
    return {lse, lse == -kInfinity ? 0.f : 1.f};
  }

  BS_INLINE float weight(float score) const {
    if (score == -kInfinity) return 0;
    return exp2f(kBase == Base::kTwo ? score - top : (score - top) * kLog2E);
  }

  struct Factors {
    float own, other;
  };
  // Takes in the state of other keys, and returns the factors for the two sums of values. A NaN in
  // either state makes `sum` NaN.
  BS_INLINE Factors merge(SoftmaxState other) {
    const float earlier_top = top;
    if (other.top > top) top = other.top;
    const Factors factors{weight(earlier_top), weight(other.top)};
    sum = sum * factors.own + other.sum * factors.other;
    return factors;
  }

  // -inf for a query that sees no key.
  BS_INLINE float lse() const {
    return kBase == Base::kTwo ? (top + log2f(sum)) * kLn2 : top + logf(sum);
  }
  // Turns the sum of the values into the output, which is 0 for a query that sees no key.
  BS_INLINE float normalizer() const { return sum == 0 ? 0 : 1 / sum; }
};

}  // namespace blocksparse
