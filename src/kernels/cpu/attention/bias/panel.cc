#include "kernels/cpu/attention/bias/panel.h"

#include <cstring>

#include "kernels/cpu/attention/bias/cells.h"

namespace blocksparse::cpu {

PanelBiases::PanelBiases(const Attention& op, const Microkernels& kernels, Executor& executor)
    : biases_(op.scores.biases), kernels_(kernels) {
  if (biases_.are_given()) panel_ = executor.scratch<float>(kPanelScores);
  if (!biases_.dense.is_given()) return;
  gathered_ = executor.scratch<float>(kPanelScores);
  std::memset(gathered_, 0, kPanelScores * sizeof(float));
}

template <class Word>
void PanelBiases::gather(const RowWalk& walk) {
  const Word* bias = static_cast<const Word*>(biases_.dense.elements.data);
  Word* gathered = static_cast<Word*>(gathered_);
  BiasCells(walk).for_each(biases_.dense, [=](int lane, int64_t row, BiasCells::Keys keys) {
    const Word* from = bias + row + keys.column;
    Word* to = gathered + lane * kPanelKeys + keys.first;
    int n = 0;
    for (; n + kUnit <= keys.count; n += kUnit) std::memcpy(to + n, from + n, kUnit * sizeof(Word));
    for (; n < keys.count; ++n) std::memcpy(to + n, from + n, sizeof(Word));
  });
}

void PanelBiases::fill(const RowWalk& walk) {
  const ScorePanel& panel = walk.panel();
  const bool has_dense = biases_.dense.is_given();
  if (has_dense) {
    const DType dtype = biases_.dense.elements.dtype;
    dtype == DType::kFloat32 ? gather<uint32_t>(walk) : gather<uint16_t>(walk);
    kernels_.floats.load_transposed({{gathered_, dtype}, kPanelKeys, panel.width, panel.keys},
                                    {panel_, panel.width});
  }
  if (const RelativeBias& relative = biases_.relative; relative.values) {
    const RelativeBias own{relative.of_head(walk.tile().sequence.head), 0, relative.reach};
    kernels_.look_up_relative(panel, own, panel_, has_dense);
  }
}

}  // namespace blocksparse::cpu
