// The fused op's work between its matrix products, with a query in each lane.
#pragma once

#include "kernels/common/sparsity/group_table.h"
#include "kernels/cpu/micro/scoring.h"

namespace blocksparse::cpu {
namespace {

// Calls `body` with a function (column, key position) -> dropout's factors.
template <class Body>
BS_INLINE void with_dropout(const ScorePanel& panel, Body body) {
  if (!panel.dropout.is_on()) return body([](const Column&, int) { return splat(1); });
  const Dropout dropout = panel.skips_dropout ? Dropout{} : panel.dropout;
  body([dropout](const Column& column, int key) BS_INLINE_LAMBDA {
    const Words hashes = dropout.of_query(bit_cast<Words>(column.tokens)) +
                         dropout.of_key<uint32_t>(key_token(column.panel, key));
    return dropout.keeps(hashes) ? splat(dropout.kept_factor) : Floats{};
  });
}

// Turns dot products into scores, and raises each query's top to them.
template <class Scoring>
__attribute__((noinline)) void find_scores(const ScorePanel& panel, const Scoring scoring,
                                           float* dots, const float* old_tops, float* new_tops) {
  for_each_column(panel, [=](const Column column) BS_INLINE_LAMBDA {
    const Floats old_top = load(old_tops + column.lane);
    Floats tops[] = {old_top, old_top, old_top};  // in turn, so that no max waits for the last
    column.for_each_score([&](int64_t at, int key, auto hide) BS_INLINE_LAMBDA {
      const Floats score = hide(scoring(column, load(dots + at), at, key).in_bits, -kInfinity);
      store(dots + at, score);
      const Floats larger = max(score, tops[0]);  // ignores NaN, which then spoils the sum
      tops[0] = tops[1], tops[1] = tops[2], tops[2] = larger;
    });
    store(new_tops + column.lane, max(max(tops[0], tops[1]), tops[2]));
  });
}

// How `weigh` leaves a panel's weights for a product of such elements.
template <class Element>
struct Weights;

template <>
struct Weights<float> {
  // Those of the even key at `at` and of the next, given the panel's width and the first lane.
  static BS_INLINE void put(float* panel, int width, int, int64_t at, Floats a, Floats b) {
    store(panel + at, a);
    store(panel + at + width, b);
  }
};

// A panel's part of the softmax of one vector of queries.
class SoftmaxLanes {
 public:
  BS_INLINE SoftmaxLanes(const float* tops, int lane) : lane_(lane), top_(load(tops + lane)) {}

  struct Two {
    Floats first, second;
  };
  // The weights of a key and of the next.
  template <class Element>
  BS_INLINE Two weigh_two(const float* scores, int width) {
    const Two weights{exp2<Element>(load(scores) - shift_),
                      exp2<Element>(load(scores + width) - shift_)};
    sum_ += weights.first + weights.second;
    return weights;
  }

  BS_INLINE void add_to(RunningSoftmax running) const {
    const Floats rescale = exp2(load(running.top + lane_) - shift_);
    store(running.top + lane_, top_);
    store(running.sum + lane_, load(running.sum + lane_) * rescale + sum_);
    store(running.rescale + lane_, rescale);
  }

 private:
  int lane_;
  Floats top_;
  Floats shift_ = top_ == -kInfinity ? Floats{} : top_;  // nothing has been visible yet
  Floats sum_{};
};

template <class Element>
void weigh(const ScorePanel& panel, float* dots, const float* biases, RunningSoftmax running) {
  float tops[kGroupPositions];
  with_scoring(panel.rule, biases,
               [&](auto scoring) { find_scores(panel, scoring, dots, running.top, tops); });
  with_dropout(panel, [&](const auto kept) {
    for_each_column(panel, [&tops, dots, running, kept](const Column column) BS_INLINE_LAMBDA {
      const int width = column.panel.width;
      SoftmaxLanes softmax(tops, column.lane);
      column.for_each_key(2, [&](int64_t at, int key) BS_INLINE_LAMBDA {
        const auto [a, b] = softmax.weigh_two<Element>(dots + at, width);
        Weights<Element>::put(dots, width, column.lane, at, a * kept(column, key),
                              b * kept(column, key + 1));
      });
      softmax.add_to(running);
    });
  });
}

template <class Scoring, class Kept>
__attribute__((noinline)) void find_score_gradients(const ScorePanel& panel, const Scoring scoring,
                                                    const Kept kept, const BackwardScores scores) {
  for_each_column(panel, [=](const Column column) BS_INLINE_LAMBDA {
    const Floats lse = load(scores.lse_bits + column.lane), mean = load(scores.means + column.lane);
    column.for_each_score([&](int64_t at, int key, auto hide) BS_INLINE_LAMBDA {
      const Score<Floats> score = scoring(column, load(scores.weights + at), at, key);
      Floats weight = exp2(QueryStatistics::exponent(score.in_bits, lse));
      // No mask hides a lane without a query, whose bias may be NaN.
      if (Scoring::kMayBias) weight = lse == kInfinity ? Floats{} : weight;
      const Floats factor = kept(column, key);
      store(scores.weights + at, hide(weight * factor, 0));
      const Floats d_capped = weight * (load(scores.d_scores + at) * factor - mean);
      store(scores.d_scores + at, hide(d_capped * score.slope, 0));
      if (Scoring::kMayCap && scores.d_capped) store(scores.d_capped + at, hide(d_capped, 0));
    });
  });
}

void weigh_backward(const ScorePanel& panel, BackwardScores scores) {
  with_scoring(panel.rule, scores.biases, [&](auto scoring) {
    with_dropout(panel, [&](auto kept) { find_score_gradients(panel, scoring, kept, scores); });
  });
}

}  // namespace
}  // namespace blocksparse::cpu
