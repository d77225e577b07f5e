#include "kernels/cpu/attention/tiled/forward.h"

#include <cmath>

#include "kernels/common/attention/softmax_state.h"

namespace blocksparse::cpu {

ForwardPass::ForwardPass(const Attention& op, Outputs outputs, const Microkernels& kernels,
                         Executor& executor)
    : op_(op),
      outputs_(outputs),
      kernels_(kernels),
      arithmetic_(kernels.arithmetic_for(op.q.elements.dtype)),
      products_(arithmetic_, lanes(), executor),
      q_(op, op.q, Form::kAlong, arithmetic_, lanes(), executor),
      keys_(op, op.k, Form::kAlong, arithmetic_, lanes(), executor),
      values_(op, op.v, Form::kAcross, arithmetic_, lanes(), executor),
      biases_(op, kernels, executor),
      panel_(executor.scratch<float>(kPanelScores)) {}

ForwardPass::State ForwardPass::state(Executor& executor) const {
  return {{op_, op_.q, Form::kTransposed, arithmetic_, lanes(), executor},
          {op_, op_.out, Form::kAlong, kernels_.floats, lanes(), executor}};
}

void ForwardPass::look_ahead(const QueryTile& tile, const QueryTile& next) {
  expect(lookahead(), next, op_.q);
  if (is_read_first(op_, outputs_)) expect(lookahead(), tile, op_.out);
  announce_later(next, keys_, values_, lookahead());
}

void ForwardPass::begin(const QueryTile& tile, State& state) {
  q_.load(tile);
  state.q_transposed.load(q_.rows());
  state.sums.make_room(tile.slots);
  std::fill_n(state.top, kGroupPositions, -kInfinity);
  std::fill_n(state.sum, kGroupPositions, 0.f);
}

void ForwardPass::add(const RowWalk& walk, State& state) {
  float rescale[kGroupPositions];
  products_.dots(walk, keys_, state.q_transposed.tile(), panel_);
  announce_next(walk, keys_, values_, lookahead());
  kernels_.weigh(walk.panel(), panel_, biases_.look_up(walk), {state.top, state.sum, rescale});
  products_.sum_over_keys(walk, panel_, values_, state.sums.tile(), rescale);
}

void ForwardPass::finish(const RowWalk& walk, const State& state) const {
  if (outputs_ == Outputs::kOfEarlierPasses) return join(walk.tile(), state);
  float factors[kGroupPositions];
  walk.tile().for_each_query([&](int slot, int64_t index) {
    const SoftmaxState<> softmax{state.top[slot], state.sum[slot]};
    factors[slot] = softmax.normalizer();
    op_.lse[index] = softmax.lse();
  });
  kernels_.store(state.sums.tile(), walk.tile().patch(op_.out), factors);
}

// The earlier passes count as one more key, whose score is their lse and whose value is their out.
void ForwardPass::join(const QueryTile& tile, const State& state) const {
  float factors[kGroupPositions] = {}, kept[kGroupPositions];
  std::fill_n(kept, kGroupPositions, 1.f);
  tile.for_each_query([&](int slot, int64_t index) {
    if (state.sum[slot] == 0) return;
    const float earlier_top = op_.lse[index] * kLog2E, top = std::max(earlier_top, state.top[slot]);
    const float earlier = std::exp2(earlier_top - top), own = std::exp2(state.top[slot] - top);
    const float sum = earlier + own * state.sum[slot];
    kept[slot] = earlier / sum;
    factors[slot] = own / sum;
    op_.lse[index] = (top + std::log2(sum)) * kLn2;
  });
  kernels_.add_to(state.sums.tile(), tile.patch(op_.out), factors, kept);
}

}  // namespace blocksparse::cpu
