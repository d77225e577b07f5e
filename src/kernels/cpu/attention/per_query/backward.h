// Writes the gradients of one chunk's queries, and adds to those of the keys.
#pragma once

#include "kernels/cpu/attention/key_gradients.h"
#include "kernels/cpu/attention/per_query/products.h"

namespace blocksparse::cpu {

class ChunkBackward {
 public:
  ChunkBackward(const AttentionGrad& grad, const ChunkPlan& plan, const Microkernels& kernels,
                Executor& executor);

  void run(const Chunk& chunk, KeyGradients& gradients);

 private:
  void load(const Chunk& chunk, int head);
  void find_weight_sums();
  // Of the current panel.
  BackwardScores scores();
  void add_panel(KeyGradients::Sums sums);
  void finish(const Chunk& chunk, int head);

  const AttentionGrad& grad_;
  const Attention& op_;
  const Microkernels& kernels_;
  const Arithmetic& arithmetic_;
  Field q_, d_out_, dq_;
  ChunkWalk walk_;
  GatheredProducts products_;
  BlockOperand keys_, values_;
  std::optional<BlockOperand> keys_across_;  // if that is another form than keys_
  Tile q_rows_, d_out_rows_;                 // of the panel's lanes
  float *weights_, *d_scores_;               // panels
  float* by_query_;
  QueryStatistics* statistics_;                               // for each member
  float lse_bits_[kGroupPositions], means_[kGroupPositions];  // those of the panel's lanes
  bool is_coarse_ = false;                                    // whether some member's lse is coarse
  double* weight_sums_;                                       // for each member, only if it is
};

}  // namespace blocksparse::cpu
