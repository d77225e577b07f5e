// The step that both backward passes share.
#pragma once

#include "kernels/cuda/view.h"

namespace blocksparse::cuda {

// From the dot products `x`, turns the gradients `dx` of the weights after dropout into those of
// the scaled scores. For the keys' pass, `x` becomes those weights. statistics(n, i) is of a
// score's query.
template <int kWidth, bool kOwnsKeys, class Statistics>
BS_DEVICE void to_score_gradients(const Attention& op, const View<kWidth, kOwnsKeys>& view,
                                  float scale, Sums<kWidth>& x, Sums<kWidth>& dx,
                                  Statistics statistics) {
  typename View<kWidth, kOwnsKeys>::Kept kept{};
  if (op.dropout_rate > 0) {
    kept = view.kept();
    view.for_each([&](int n, int i) { dx.at[n][i] *= kept(n, i); });
  }
  view.for_each_score(x, scale, [&](int n, int i, Score<float> score) {
    const QueryStatistics query = statistics(n, i);
    const float weight = fast_exp2(QueryStatistics::exponent(score.bits, query.lse_bits));
    dx.at[n][i] = weight * (dx.at[n][i] - query.mean) * score.slope;
    if (kOwnsKeys) x.at[n][i] = weight;
  });
  view.hide(dx, 0);
  view.hide(x, 0);
  if (kOwnsKeys && op.dropout_rate > 0)
    view.for_each([&](int n, int i) { x.at[n][i] *= kept(n, i); });
}

}  // namespace blocksparse::cuda
