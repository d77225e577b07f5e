// The forward step for a panel in which every query of a whole tile sees every key.
//
// The products keep a processor's multipliers busy and leave its adders idle, and most of a softmax
// runs on the adders. So the first product scores its dot products while they are in registers, and
// the second finds the weights of the next vector of queries between its own multiply-adds.
#pragma once

#include "kernels/cpu/micro/multiply.h"
#include "kernels/cpu/micro/weights.h"

namespace blocksparse::cpu {
namespace {

// A register tile must span the panel, and leave registers for the softmax.
constexpr bool kOverlapsSoftmax = kMaxVectors * kLanes == kGroupPositions && kRegisters >= 32;

template <class Step, class Scoring>
__attribute__((noinline)) void score_full_panel(const ScorePanel& panel, const Scoring scoring,
                                                const Product& dots, const float* old_tops,
                                                float* new_tops) {
  using Dots = TileOfWidth<kMaxVectors>;
  const ScorePanel own = panel;  // a copy, which no store can alias
  const int64_t key_stride = dots.a_stride, query_stride = dots.b_stride;
  float* const scores = dots.c.data;
  Floats tops[kMaxVectors];
  BS_UNROLL
  for (int v = 0; v < kMaxVectors; ++v) tops[v] = load(old_tops + v * kLanes);
  int64_t first = 0;
  for (int n = 0; n < own.run_count; ++n) {
    const KeyRun run = own.runs[n];
    const Product::Term term = dots.terms[n];
    for (int key = 0; key < run.keys; key += Dots::kRows, first += Dots::kRows * kGroupPositions) {
      prefetch_ahead(*dots.lookahead);
      Dots tile;
      // The same rows of the next panel, which the hardware does not foresee.
      int64_t fetched = key * key_stride * sizeof(float);
      const auto trickle = [&] { prefetch(term.upcoming, fetched += Dots::kRows * sizeof(float)); };
      tile.template add_product<Step>(term.a + key * key_stride, key_stride, 1, term.b,
                                      query_stride, term.depth, trickle);
      tile.for_each([&](int row, int lane, Floats dot) BS_INLINE_LAMBDA {
        const int64_t at = first + row * kGroupPositions + lane;
        const Floats score = scoring(Column{own, lane}, dot, at, run.first_key + key + row).in_bits;
        store(scores + at, score);
        tops[lane / kLanes] = max(score, tops[lane / kLanes]);  // ignores NaN, as find_scores does
      });
    }
  }
  BS_UNROLL
  for (int v = 0; v < kMaxVectors; ++v) store(new_tops + v * kLanes, tops[v]);
}

// The first band of `product`, whose weights are still scores.
template <class Step, class Element, class Sums>
__attribute__((noinline)) void weigh_and_sum(const Product& product, float* panel, int keys,
                                             const float* tops, RunningSoftmax running) {
  constexpr int kUnitWords = kUnit * sizeof(Element) / sizeof(float);
  // The register tiles of one vector of queries share the weighing of the next.
  constexpr int kWeighedPerUnit = kUnit * Sums::kRows / kLanes;
  const int64_t value_stride = product.b_stride;
  const Tile c = product.c;

  // Calls meanwhile() for each unit of keys.
  const auto sum_lanes = [&](int lane, auto meanwhile) BS_INLINE_LAMBDA {
    for (int row = lane; row < lane + kLanes; row += Sums::kRows) {
      prefetch_ahead(*product.lookahead);
      Sums sums;
      const float* weights = panel + row;
      for (int t = 0; t < product.term_count; ++t) {
        const float* values = product.terms[t].b;
        for (int64_t left = product.terms[t].depth; left > 0; left -= kUnitWords) {
          meanwhile();
          sums.template add_product<Step>(weights, 1, kGroupPositions, values, value_stride,
                                          kUnitWords, [] {});
          weights += kUnitWords * kGroupPositions, values += kUnitWords * value_stride;
        }
      }
      float* const first = c.data + row * c.stride;
      if (product.accumulate) {
        sums.for_each([&](int r, int at, Floats sum) BS_INLINE_LAMBDA {
          float* target = first + r * c.stride + at;
          store(target, load(target) * running.rescale[row + r] + sum);
        });
      } else {
        sums.for_each([&](int r, int at, Floats sum) { store(first + r * c.stride + at, sum); });
      }
    }
  };

  for (int lane = 0; lane < kGroupPositions; lane += kLanes) {
    SoftmaxLanes softmax(tops, lane);
    int64_t at = lane;
    const auto weigh_keys = [&](int count) BS_INLINE_LAMBDA {
      for (int key = 0; key < count; key += 2, at += 2 * kGroupPositions) {
        const auto [a, b] = softmax.weigh_two<Element>(panel + at, kGroupPositions);
        Weights<Element>::put(panel, kGroupPositions, lane, at, a, b);
      }
    };
    if (lane == 0) {
      weigh_keys(keys);
    } else {
      sum_lanes(lane - kLanes, [&]() BS_INLINE_LAMBDA { weigh_keys(kWeighedPerUnit); });
    }
    softmax.add_to(running);
  }
  sum_lanes(kGroupPositions - kLanes, [] {});
}

template <class Step, class Element>
void attend_to_full_panel(const ScorePanel& panel, const Product& dots, const float* biases,
                          RunningSoftmax running, const Product& sums) {
  float tops[kGroupPositions];
  with_scoring(panel.rule, biases, [&](auto scoring) {
    score_full_panel<Step>(panel, scoring, dots, running.top, tops);
  });
  for_each_band(sums.columns, [&](auto tile, int64_t column) {
    using Sums = decltype(tile);
    if (column > 0) return multiply_band<Step, Sums, true, false>(sums, column);
    using FewerSums = RegisterTile<Sums::kVectors <= 2 ? 8 : 4, Sums::kVectors>;
    weigh_and_sum<Step, Element, FewerSums>(sums, dots.c.data, panel.keys, tops, running);
  });
}

template <class Step, class Element>
constexpr Arithmetic::AttendToFullPanel full_panel_kernel() {
  if constexpr (kOverlapsSoftmax) return attend_to_full_panel<Step, Element>;
  return nullptr;
}

}  // namespace
}  // namespace blocksparse::cpu
