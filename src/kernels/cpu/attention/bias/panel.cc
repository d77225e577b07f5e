#include "kernels/cpu/attention/bias/panel.h"

#include <algorithm>
#include <cstring>

namespace blocksparse::cpu {

PanelBiases::PanelBiases(const Attention& op, const Microkernels& kernels, Executor& executor)
    : biases_(op.scores.biases), kernels_(kernels) {
  if (biases_.are_given()) panel_ = executor.scratch<float>(kPanelScores);
  if (!biases_.dense.is_given()) return;
  gathered_ = executor.scratch<float>(kPanelScores);
  std::memset(gathered_, 0, kPanelScores * sizeof(float));
}

template <class Word>
void PanelBiases::gather(const BiasCells& cells) {
  const Word* bias = static_cast<const Word*>(biases_.dense.elements.data);
  Word* gathered = static_cast<Word*>(gathered_);
  cells.for_each(biases_.dense, [=](int lane, int64_t row, BiasCells::Keys keys) {
    const Word* from = bias + row + keys.column;
    Word* to = gathered + lane * kPanelKeys + keys.first;
    int n = 0;
    for (; n + kUnit <= keys.count; n += kUnit) std::memcpy(to + n, from + n, kUnit * sizeof(Word));
    for (; n < keys.count; ++n) std::memcpy(to + n, from + n, sizeof(Word));
  });
}

void PanelBiases::load_dense(const RowWalk& walk, Lookahead* lookahead) {
  const ScorePanel& panel = walk.panel();
  const DenseBias& bias = biases_.dense;
  const BiasCells cells(walk);
  if (lookahead) cells.expect_next(bias, *lookahead);
  const auto transpose = [&](const Patch& from, int first_key) {
    kernels_.floats.load_transposed(from, {panel_ + first_key * panel.width, panel.width});
  };
  const auto fills_vectors = [&](const BiasCells::Keys& keys) {
    return keys.count % kernels_.lanes == 0;
  };
  if (walk.tile().is_contiguous && std::all_of(cells.begin(), cells.end(), fills_vectors)) {
    for (const BiasCells::Keys& keys : cells)
      transpose(cells.patch(bias, keys.column, keys.count), keys.first);
  } else {
    const DType dtype = bias.elements.dtype;
    dtype == DType::kFloat32 ? gather<uint32_t>(cells) : gather<uint16_t>(cells);
    transpose({{gathered_, dtype}, kPanelKeys, panel.width, round_up(panel.keys, kernels_.lanes)},
              0);
  }
}

void PanelBiases::fill(const RowWalk& walk, Lookahead* lookahead) {
  const ScorePanel& panel = walk.panel();
  const bool has_dense = biases_.dense.is_given();
  if (has_dense) load_dense(walk, lookahead);
  if (const RelativeBias& relative = biases_.relative; relative.values) {
    const RelativeBias own{relative.of_head(walk.tile().sequence.head), 0, relative.reach};
    kernels_.look_up_relative(panel, own, panel_, has_dense);
  }
}

}  // namespace blocksparse::cpu
