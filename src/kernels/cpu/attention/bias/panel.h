// The learned biases of a panel's scores, added up in a panel of their own.
#pragma once

#include "kernels/cpu/attention/bias/cells.h"
#include "kernels/cpu/runtime/executor.h"

namespace blocksparse::cpu {

class PanelBiases {
 public:
  PanelBiases(const Attention& op, const Microkernels& kernels, Executor& executor);

  // As Arithmetic::weigh takes them. They last until the next call. Products that go by
  // `lookahead` will prefetch the next panel's.
  const float* look_up(const RowWalk& walk, Lookahead* lookahead = nullptr) {
    if (panel_) fill(walk, lookahead);
    return panel_;
  }

 private:
  void fill(const RowWalk& walk, Lookahead* lookahead);
  void load_dense(const RowWalk& walk, Lookahead* lookahead);
  template <class Word>
  void gather(const BiasCells& cells);

  const Biases& biases_;
  const Microkernels& kernels_;
  float* panel_ = nullptr;
  void* gathered_ = nullptr;  // [lanes, kPanelKeys] of the dense bias, in its own type
};

}  // namespace blocksparse::cpu
