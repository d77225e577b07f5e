// The results of a tile of queries: an online softmax along its keys. A Bundle drives it.
#pragma once

#include "kernels/cpu/attention/bias/panel.h"
#include "kernels/cpu/attention/tiled/bundle.h"
#include "kernels/cpu/attention/tiled/panel_products.h"

namespace blocksparse::cpu {

class TileForward {
 public:
  struct State {
    QueryColumns q_columns;
    QueryOperand sums;
    float top[kGroupPositions] = {}, sum[kGroupPositions] = {};  // as in RunningSoftmax
  };
  static Footprint footprint(const Attention& op) {
    return {op.q.size + op.v.size, op.k.size + op.v.size};
  }

  TileForward(const Attention& op, const Microkernels& kernels, Executor& executor);
  State state(Executor& executor) const;

  int lanes() const { return kernels_.lanes; }
  int64_t reach() const { return std::min(keys_.capacity(), values_.capacity()); }
  Lookahead& lookahead() { return products_.lookahead(); }

  // Asks for the rows that the next tile reads and writes to be prefetched.
  void look_ahead(const QueryTile& next);
  void begin(const QueryTile& tile, State& state);
  void add(const RowWalk& walk, State& state);
  void finish(const RowWalk& walk, const State& state) const;

 private:
  const Attention& op_;
  const Microkernels& kernels_;
  const Arithmetic& arithmetic_;
  PanelProducts products_;
  QueryOperand q_;
  KeyTiles keys_, values_;
  PanelBiases biases_;
  float* panel_;
};

}  // namespace blocksparse::cpu
