// The weights of a panel, recomputed from the lse, and the gradients of its scores: two products,
// with which every gradient of the fused op starts.
#pragma once

#include "kernels/cpu/attention/bias/panel.h"
#include "kernels/cpu/attention/tiled/panel_products.h"

namespace blocksparse::cpu {

class ScoreGradients {
 public:
  // Of one tile.
  struct State {
    QueryOperand q, d_out;
    QueryColumns q_columns, d_out_columns;
    float lse_bits[kGroupPositions] = {}, means[kGroupPositions] = {};  // as in QueryStatistics
    bool is_coarse = false;                    // whether some query's lse is coarse
    double weight_sums[kGroupPositions] = {};  // only if it is
  };

  // `for_biases` says whether d_biases() is wanted.
  ScoreGradients(const Attention& op, const Dense& d_out, const float* d_lse, bool for_biases,
                 const Microkernels& kernels, Executor& executor);
  State state(Executor& executor) const;

  int lanes() const { return kernels_.lanes; }
  int64_t reach() const { return std::min(keys_.capacity(), values_.capacity()); }
  PanelProducts& products() { return products_; }
  KeyTiles& keys() { return keys_; }

  // Asks for the rows that the next tile reads to be prefetched: of its keys, those in `of_keys`.
  void look_ahead(const QueryTile& next, KeyTiles::Tensors of_keys);

  // It may walk along the tile, with that `reach`.
  void begin(const QueryTile& tile, State& state, int64_t reach);
  // Fills the following panels, for the units that see each run.
  void find(const RowWalk& walk, const State& state);

  float* weights() const { return weights_; }    // after dropout
  float* d_scores() const { return d_scores_; }  // before the soft cap
  float* d_biases() const { return d_capped_ ? d_capped_ : d_scores_; }

 private:
  bool rounds_unlike_forward(const QueryTile& tile, const State& state) const;
  void find_lse(const QueryTile& tile, const State& state, int64_t reach, float* lse);
  void find_statistics(const QueryTile& tile, State& state, int64_t reach);
  BackwardScores scores(const RowWalk& walk, const State& state);
  void find_weight_sums(const QueryTile& tile, State& state, int64_t reach);

  const Attention& op_;
  const Dense& d_out_;
  const float* d_lse_;
  const bool is_decoded_chunk_;
  const Microkernels& kernels_;
  const Arithmetic& arithmetic_;
  PanelProducts products_;
  KeyTiles keys_, values_;
  PanelBiases biases_;
  float *weights_, *d_scores_, *d_capped_;
};

}  // namespace blocksparse::cpu
