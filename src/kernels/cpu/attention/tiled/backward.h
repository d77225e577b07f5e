// The gradients that come from a tile of queries: five products, with the weights recomputed.
// A Bundle drives it.
#pragma once

#include <optional>

#include "kernels/cpu/attention/bias/relative_gradient.h"
#include "kernels/cpu/attention/key_gradients.h"
#include "kernels/cpu/attention/tiled/bundle.h"
#include "kernels/cpu/attention/tiled/score_gradients.h"

namespace blocksparse::cpu {

class TileBackward {
 public:
  struct State {
    ScoreGradients::State scores;
    QueryOperand dq;
    std::optional<QueryOperand> q_across = {}, d_out_across = {};  // where that form differs
  };
  static Footprint footprint(const Attention& op) {
    return {3 * op.q.size + 2 * op.v.size, 2 * (op.k.size + op.v.size)};
  }

  TileBackward(const AttentionGrad& grad, const Microkernels& kernels, Executor& executor);
  State state(Executor& executor) const;

  int lanes() const { return kernels_.lanes; }
  int64_t reach() { return std::min(scores_.reach(), keys_across().capacity()); }
  Lookahead& lookahead() { return scores_.products().lookahead(); }

  // Where the following tiles add their parts of dk and dv, and of the gradients of relative_bias
  // and alibi_slopes. `relative_sums` is null, or has sums for each head that shares the key head.
  void sum_into(KeyGradients& gradients, RelativeSums* relative_sums) {
    gradients_ = &gradients;
    relative_sums_ = relative_sums;
  }

  // Asks for the rows that the next tile reads and writes to be prefetched.
  void look_ahead(const QueryTile& next);
  void begin(const QueryTile& tile, State& state);
  void add(const RowWalk& walk, const State& state);
  // Writes dq and d_scale.
  void finish(const RowWalk& walk, const State& state) const;

 private:
  KeyTiles& keys_across() { return keys_across_ ? *keys_across_ : scores_.keys(); }
  void add_to_relative_sums(const RowWalk& walk);
  void add_to_keys(const RowWalk& walk, const State& state);

  const AttentionGrad& grad_;
  const Attention& op_;
  const Microkernels& kernels_;
  const Arithmetic& arithmetic_;
  ScoreGradients scores_;
  std::optional<KeyTiles> keys_across_;  // where that form differs
  KeyGradients* gradients_ = nullptr;
  RelativeSums* relative_sums_ = nullptr;
};

}  // namespace blocksparse::cpu
