// The gradients that come from a tile of queries: five products, with the weights recomputed.
// A Bundle drives it.
#pragma once

#include <optional>

#include "kernels/cpu/bundle.h"
#include "kernels/cpu/key_gradients.h"
#include "kernels/cpu/panel_products.h"
#include "kernels/cpu/query_operand.h"

namespace blocksparse::cpu {

class BackwardPass {
 public:
  struct State {
    QueryOperand q_transposed, q, d_out_transposed, d_out, dq;
    float lse_bits[kGroupPositions] = {}, means[kGroupPositions] = {};  // as in QueryStatistics
    bool is_coarse = false;                                             // some query's lse is
    float corrections[kGroupPositions] = {};  // then the factors for the weights
  };
  static Footprint footprint(const Attention& op) {
    return {3 * op.q.size + 2 * op.v.size, 2 * (op.k.size + op.v.size)};
  }

  BackwardPass(const AttentionGrad& grad, const Microkernels& kernels, Executor& executor);
  State state(Executor& executor) const;

  int lanes() const { return kernels_.lanes; }
  int64_t reach() { return std::min({keys_.slots(), keys_across().slots(), values_.slots()}); }
  Lookahead& lookahead() { return products_.lookahead(); }

  // Where the following tiles add their parts of dk and dv.
  void sum_into(KeyGradients& gradients) { gradients_ = &gradients; }

  // Has what `tile` writes and `next` reads prefetched.
  void look_ahead(const QueryTile& tile, const QueryTile& next);
  void begin(const QueryTile& tile, State& state);
  void add(const RowWalk& walk, const State& state);
  // Writes dq and d_scale.
  void finish(const RowWalk& walk, const State& state) const;

 private:
  KeyTiles& keys_across() { return keys_across_ ? *keys_across_ : keys_; }
  void find_lse(const QueryTile& tile, const State& state, float* lse);
  void find_statistics(const QueryTile& tile, State& state);
  void find_corrections(const QueryTile& tile, State& state);
  void add_to_keys(const RowWalk& walk, const State& state);

  const AttentionGrad& grad_;
  const Attention& op_;
  const Microkernels& kernels_;
  const Arithmetic& arithmetic_;
  PanelProducts products_;
  KeyTiles keys_, values_;
  std::optional<KeyTiles> keys_across_;  // where that form differs
  float *weights_, *d_scores_;
  KeyGradients* gradients_ = nullptr;
};

}  // namespace blocksparse::cpu
