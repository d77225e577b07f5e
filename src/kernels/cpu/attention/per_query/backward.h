// The gradients that come from one chunk. It writes its queries' gradients, and adds to those of
// the keys.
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
  void find_corrections();
  // Turns the dot products in the two panels into weights, and the gradients of scores.
  void weigh(const ScorePanel& panel);
  // Calls visit(place in the panel, member).
  template <class Visit>
  void for_each_score(Visit visit) const;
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
  QueryStatistics* statistics_;  // for each member
  bool is_coarse_ = false;       // some member's lse is
  double* corrections_;          // then the factors for each member's weights
};

}  // namespace blocksparse::cpu
