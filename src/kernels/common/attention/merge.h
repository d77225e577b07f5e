// Joins two attention results over disjoint keys into one, on every device.
//
//   lse = ln(e^lse_a + e^lse_b)      share_x = e^(lse_x - lse)      out = the sum of share_x out_x
//
// A sink is a second result whose lse is one number for each head, and whose output is 0.
#pragma once

#include "kernels/common/attention/softmax_state.h"

namespace blocksparse {

struct Shares {
  float a, b, lse;

  static BS_INLINE Shares of(float lse_a, float lse_b) {
    auto state = SoftmaxState<Base::kE>::of_lse(lse_a);
    const auto factors = state.merge(state.of_lse(lse_b));
    return {factors.own * state.normalizer(), factors.other * state.normalizer(), state.lse()};
  }

  // The part of lse_a's gradient that comes from `out`, given d_out · (out_a - out_b). That of
  // lse_b is its opposite. Whatever reaches a query that sees no key, none of it reaches a sink.
  BS_INLINE float through_out(float dot) const { return a * b == 0 ? 0 : a * b * dot; }
};

// A row is one head of one query. All tensors are contiguous.
struct MergedParts {
  int64_t rows, size;
  int64_t rows_of_lse_b;  // a sink's logits repeat after so many
  Elements out_a, out_b;  // without data where the op has no such input
  const float *lse_a, *lse_b;

  BS_INLINE int64_t row_of_lse_b(int64_t row) const {
    return rows_of_lse_b == rows ? row : row % rows_of_lse_b;
  }
};

struct Merge : MergedParts {
  Elements out;
  float* lse;
};

struct MergeGrad : MergedParts {
  Elements d_out, d_out_a, d_out_b;
  const float* d_lse;
  float *d_lse_a, *d_lse_b;  // for each row; null unless they are wanted
};

}  // namespace blocksparse
