// The learned biases of a panel's scores, added up in a panel of their own.
#pragma once

#include "kernels/cpu/attention/tiled/row_walk.h"
#include "kernels/cpu/runtime/executor.h"

namespace blocksparse::cpu {

class PanelBiases {
 public:
  PanelBiases(const Attention& op, const Microkernels& kernels, Executor& executor);

  // As Microkernels::weigh takes them. They last until the next call.
  const float* look_up(const RowWalk& walk) {
    if (panel_) fill(walk);
    return panel_;
  }

 private:
  void fill(const RowWalk& walk);
  template <class Word>
  void gather(const RowWalk& walk);

  const Biases& biases_;
  const Microkernels& kernels_;
  float* panel_ = nullptr;
  void* gathered_ = nullptr;  // [lanes, kPanelKeys] of the dense bias, in its own type
};

}  // namespace blocksparse::cpu
