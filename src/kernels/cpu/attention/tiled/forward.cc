#include "kernels/cpu/attention/tiled/forward.h"

#include "kernels/common/attention/softmax_state.h"

namespace blocksparse::cpu {

TileForward::TileForward(const Attention& op, const Microkernels& kernels, Executor& executor)
    : op_(op),
      kernels_(kernels),
      arithmetic_(kernels.arithmetic_for(op.q.elements.dtype)),
      products_(arithmetic_, lanes(), executor),
      q_(op, op.q, Form::kAlong, arithmetic_, lanes(), executor),
      keys_(op, op.k, Form::kAlong, arithmetic_, lanes(), executor),
      values_(op, op.v, Form::kAcross, arithmetic_, lanes(), executor),
      biases_(op, kernels, executor),
      panel_(executor.scratch<float>(kPanelScores)) {}

TileForward::State TileForward::state(Executor& executor) const {
  return {{op_, op_.q, kernels_, executor},
          {op_, op_.out, Form::kAlong, kernels_.floats, lanes(), executor}};
}

void TileForward::look_ahead(const QueryTile& next) {
  if (!is_streamed(op_, op_.out)) expect(lookahead(), next, op_.out);
  expect(lookahead(), next, op_.q);
  keys_.announce(next, {&op_.k, &op_.v}, lookahead());
}

void TileForward::begin(const QueryTile& tile, State& state) {
  q_.load(tile);
  state.q_columns.load(tile, q_.tile());
  state.sums.make_room(tile.lane_count);
  std::fill_n(state.top, kGroupPositions, -kInfinity);
  std::fill_n(state.sum, kGroupPositions, 0.f);
}

void TileForward::add(const RowWalk& walk, State& state) {
  float rescale[kGroupPositions];
  const RunningSoftmax running{state.top, state.sum, rescale};
  const float* biases = biases_.look_up(walk, &lookahead());
  if (products_.is_full(walk, keys_, values_)) {
    return products_.attend_to_full_panel(walk, keys_, state.q_columns, panel_, biases, running,
                                          values_, state.sums.tile());
  }
  products_.dots(walk, keys_, state.q_columns, panel_);
  arithmetic_.weigh(walk.panel(), panel_, biases, running);
  products_.sum_over_keys(walk, panel_, values_, state.sums.tile(), rescale);
}

void TileForward::finish(const RowWalk& walk, const State& state) const {
  float factors[kGroupPositions];
  walk.tile().for_each_query([&](int lane, int64_t index) {
    const SoftmaxState<> softmax{state.top[lane], state.sum[lane]};
    factors[lane] = softmax.normalizer();
    op_.lse[index] = softmax.lse();
  });
  kernels_.store(state.sums.tile(), walk.tile().patch(op_.out), factors);
}

}  // namespace blocksparse::cpu
