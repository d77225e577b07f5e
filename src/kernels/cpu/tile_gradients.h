// The gradients that come from one tile of queries: five products, with the weights recomputed.
#pragma once

#include <optional>

#include "kernels/cpu/key_gradients.h"
#include "kernels/cpu/panel_products.h"
#include "kernels/cpu/query_operand.h"

namespace blocksparse::cpu {

class TileGradients {
 public:
  TileGradients(const AttentionGrad& grad, const Microkernels& kernels, Executor& executor);

  // Has what `next` reads prefetched while `tile` is added.
  void look_ahead(const QueryTile& tile, const QueryTile& next);
  // Writes the tile's dq and d_scale, and adds its part of dk and dv to `gradients`.
  void add(const QueryTile& tile, KeyGradients& gradients);

 private:
  // QueryStatistics, for each slot.
  struct Statistics {
    float lse_bits[kGroupPositions], means[kGroupPositions];
  };

  Statistics statistics_of(const QueryTile& tile) const;
  bool find_corrections(const QueryTile& tile, Tile q_transposed, const Statistics& statistics,
                        float* corrections);
  void add_to_keys(const RowWalk& walk, Tile q, Tile d_out, KeyGradients& gradients);
  void write_queries(const RowWalk& walk, Tile dq, const Statistics& statistics) const;

  const AttentionGrad& grad_;
  const Attention& op_;
  const Microkernels& kernels_;
  const Arithmetic& arithmetic_;
  PanelProducts products_;
  KeyTiles keys_, values_;
  std::optional<KeyTiles> keys_across_;  // where that form differs
  QueryOperand q_transposed_, q_, d_out_transposed_, d_out_, dq_;
  float *weights_, *d_scores_;
};

}  // namespace blocksparse::cpu
