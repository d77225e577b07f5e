// A huge lse is rounded so coarsely that the weights which follow from it do not sum to 1. The
// backward kernels then walk along the keys twice: to sum the weights, and to divide by that sum.
//
// In both functions, sum_of(lane) is the float64 sum for the query in that lane of the panel.
#pragma once

#include <algorithm>

#include "kernels/cpu/attention/tiled/slots.h"

namespace blocksparse::cpu {

// Calls visit(index in the panel, lane) for each score that the panel has.
template <class Visit>
void for_each_score(const ScorePanel& panel, Visit visit) {
  for (int n = 0, key = 0; n < panel.run_count; ++n) {
    for (const int end = key + panel.runs[n].keys; key < end; ++key) {
      for (int lane = 0; lane < panel.width; ++lane)
        if (panel.runs[n].seeing >> lane / kUnit & 1) visit(key * panel.width + lane, lane);
    }
  }
}

// `scores.weights` holds the panel's dot products.
template <class SumOf>
void sum_weights(const Microkernels& kernels, ScorePanel panel, BackwardScores scores,
                 SumOf sum_of) {
  panel.skips_dropout = true;
  std::fill_n(scores.d_scores, panel.keys * panel.width, 0.f);
  kernels.weigh_backward(panel, scores);
  for_each_score(panel, [&](int at, int lane) { sum_of(lane) += scores.weights[at]; });
}

// Follows Microkernels::weigh_backward.
template <class SumOf>
void correct_weights(const ScorePanel& panel, BackwardScores scores, SumOf sum_of) {
  float factors[kGroupPositions];
  for (int lane = 0; lane < panel.width; ++lane) {
    const bool is_coarse = QueryStatistics{scores.lse_bits[lane], 0}.is_coarse();
    factors[lane] = is_coarse ? QueryStatistics::correction(sum_of(lane)) : 1;
  }
  for (float* values : {scores.weights, scores.d_scores, scores.d_capped}) {
    if (values) for_each_score(panel, [&](int at, int lane) { values[at] *= factors[lane]; });
  }
}

}  // namespace blocksparse::cpu
