// The fused op's work between its matrix products, with a query in each lane.
#pragma once

#include "kernels/common/sparsity/layout.h"
#include "kernels/cpu/micro/exp.h"
#include "kernels/cpu/micro/microkernels.h"

namespace blocksparse::cpu {
namespace {

struct VectorMath {
  static BS_INLINE Floats exp2(Floats x) { return cpu::exp2(x); }
  static BS_INLINE Floats tanh(Floats x) { return tanh_of<VectorMath>(x); }
  static BS_INLINE Floats quotient(Floats x, Floats y) { return x / y; }
  static BS_INLINE Floats real(Integers x) { return __builtin_convertvector(x, Floats); }
};

BS_INLINE Units units_of_vector(int lane) {
  return ((1u << ceil_div(kLanes, kUnit)) - 1) << lane / kUnit;
}

// This mask leaves a token's number unchanged, and makes a spare slot's small enough that no
// distance overflows.
constexpr int kTokenBits = 2 * kMaxLength - 1;

BS_INLINE Integers query_tokens(const ScorePanel& panel, int lane) {
  return read<Integers>(panel.positions + lane) & kTokenBits;
}

BS_INLINE int key_token(const ScorePanel& panel, int position) {
  return panel.key_tokens ? panel.key_tokens[position] & kTokenBits : position;
}

// One vector of queries, and its column of a panel.
template <bool kPlain>
struct QueryLanes {
  static constexpr bool kIsPlain = kPlain;

  const ScorePanel panel;  // a copy, which no store can alias
  int lane;
  Integers tokens = query_tokens(panel, lane);

  // Calls visit(offset in the panel, key, hide) for each key that one of the queries may see;
  // hide(x, y) is y where it is hidden.
  template <class Visit>
  BS_INLINE void for_each_key(Visit visit) const {
    const Units own = units_of_vector(lane);
    for (int n = 0, at = lane; n < panel.run_count; ++n) {
      const KeyRun run = panel.runs[n];
      if (!(run.seeing & own)) {
        at += run.keys * panel.width;
      } else if (!(run.masked & own)) {
        for (int first = 0; first < run.keys; first += 4) {
          _Pragma("GCC unroll 4") for (int c = 0; c < 4; ++c, at += panel.width) {
            visit(at, run.first_key + first + c, [](Floats x, float) { return x; });
          }
        }
      } else {
        Words bits = read<Words>(run.visible + lane) >> run.first_bit;
        for (int c = 0; c < run.keys; ++c, at += panel.width, bits >>= 1) {
          visit(at, run.first_key + c,
                [bits](Floats x, float hidden) { return (bits & 1) != 0 ? x : splat(hidden); });
        }
      }
    }
  }

  BS_INLINE Score<Floats> score(const float* dots, const float* biases, int at, int key) const {
    const Floats dot = load(dots + at);
    if (kPlain) return {dot * panel.rule.plain_factor(), splat(1)};
    Score<Floats> score = panel.rule.template score<VectorMath>(dot, tokens, key_token(panel, key));
    if (biases) score.in_bits = with_bias(score.in_bits, load(biases + at));
    return score;
  }

  BS_INLINE Floats kept(int key) const {
    const Dropout& dropout = panel.dropout;
    if (kPlain || !dropout.is_on() || panel.skips_dropout) return splat(1);
    const Words hashes =
        dropout.of_query(bit_cast<Words>(tokens)) + dropout.of_key<uint32_t>(key_token(panel, key));
    return dropout.keeps(hashes) ? splat(dropout.kept_factor) : Floats{};
  }
};

template <class Body>
BS_INLINE void for_each_query_vector(const ScorePanel& panel, Body body) {
  const bool plain = panel.rule.is_plain() && !panel.dropout.is_on();
  for (int lane = 0; lane < panel.width; lane += kLanes) {
    if (!(panel.seeing & units_of_vector(lane))) continue;
    plain ? body(QueryLanes<true>{panel, lane}) : body(QueryLanes<false>{panel, lane});
  }
}

void weigh(const ScorePanel& panel, float* dots, const float* biases, RunningSoftmax running) {
  for_each_query_vector(panel, [=](const auto queries) {
    const Floats old_top = load(running.top + queries.lane);
    Floats tops[] = {old_top, old_top, old_top};  // in turn, so that no max waits for the last
    queries.for_each_key([&](int at, int key, auto hide) {
      const Floats score = hide(queries.score(dots, biases, at, key).in_bits, -kInfinity);
      store(dots + at, score);
      const Floats larger = max(score, tops[0]);  // ignores NaN, which then spoils the sum
      tops[0] = tops[1], tops[1] = tops[2], tops[2] = larger;
    });
    const Floats top = max(max(tops[0], tops[1]), tops[2]);
    const Floats shift = top == -kInfinity ? Floats{} : top;  // nothing has been visible yet
    Floats sum{};
    queries.for_each_key([&](int at, int key, auto) {
      const Floats weight = exp2(load(dots + at) - shift);
      sum += weight;
      store(dots + at, weight * queries.kept(key));
    });
    const Floats rescale = exp2(old_top - shift);
    store(running.top + queries.lane, top);
    store(running.sum + queries.lane, load(running.sum + queries.lane) * rescale + sum);
    store(running.rescale + queries.lane, rescale);
  });
}

void weigh_backward(const ScorePanel& panel, BackwardScores scores) {
  for_each_query_vector(panel, [=](const auto queries) {
    constexpr bool kPlain = decltype(queries)::kIsPlain;
    const Floats lse = load(scores.lse_bits + queries.lane),
                 mean = load(scores.means + queries.lane);
    queries.for_each_key([&](int at, int key, auto hide) {
      const Score<Floats> score = queries.score(scores.weights, scores.biases, at, key);
      Floats weight = exp2(QueryStatistics::exponent(score.in_bits, lse));
      // No mask hides a lane without a query, whose bias may be NaN.
      if (!kPlain) weight = lse == kInfinity ? Floats{} : weight;
      const Floats kept = queries.kept(key);
      store(scores.weights + at, hide(weight * kept, 0));
      const Floats d_capped = weight * (load(scores.d_scores + at) * kept - mean);
      store(scores.d_scores + at, hide(d_capped * score.slope, 0));
      if (!kPlain && scores.d_capped) store(scores.d_capped + at, hide(d_capped, 0));
    });
  });
}

}  // namespace
}  // namespace blocksparse::cpu
