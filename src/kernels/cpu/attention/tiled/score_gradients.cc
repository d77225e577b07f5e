#include "kernels/cpu/attention/tiled/score_gradients.h"

#include "kernels/common/attention/softmax_state.h"
#include "kernels/cpu/attention/coarse_lse.h"
#include "kernels/cpu/attention/decode/forward.h"

namespace blocksparse::cpu {

ScoreGradients::ScoreGradients(const Attention& op, const Dense& d_out, const float* d_lse,
                               bool for_biases, const Microkernels& kernels, Executor& executor)
    : op_(op),
      d_out_(d_out),
      d_lse_(d_lse),
      is_decoded_chunk_(decodes_chunk(op)),
      kernels_(kernels),
      arithmetic_(kernels.arithmetic_for(op.q.elements.dtype)),
      products_(arithmetic_, lanes(), executor),
      keys_(op, op.k, Form::kAlong, arithmetic_, lanes(), executor),
      values_(op, op.v, Form::kAlong, arithmetic_, lanes(), executor),
      biases_(op, kernels, executor),
      weights_(executor.scratch<float>(kPanelScores)),
      d_scores_(executor.scratch<float>(kPanelScores)),
      d_capped_(for_biases && op.scores.softcap != 0 ? executor.scratch<float>(kPanelScores)
                                                     : nullptr) {}

ScoreGradients::State ScoreGradients::state(Executor& executor) const {
  return {{op_, op_.q, Form::kAlong, arithmetic_, lanes(), executor},
          {op_, d_out_, Form::kAlong, arithmetic_, lanes(), executor},
          {op_, op_.q, kernels_, executor},
          {op_, d_out_, kernels_, executor}};
}

void ScoreGradients::look_ahead(const QueryTile& next, KeyTiles::Tensors of_keys) {
  expect(products_.lookahead(), next, op_.q);
  expect(products_.lookahead(), next, op_.out);
  expect(products_.lookahead(), next, d_out_);
  keys_.announce(next, of_keys, products_.lookahead());
}

void ScoreGradients::begin(const QueryTile& tile, State& state, int64_t reach) {
  state.q.load(tile);
  state.q_columns.load(tile, state.q.tile());
  state.d_out.load(tile);
  state.d_out_columns.load(tile, state.d_out.tile());
  find_statistics(tile, state, reach);
  state.is_coarse =
      std::any_of(state.lse_bits, state.lse_bits + tile.lane_count,
                  [](float lse_bits) { return QueryStatistics{lse_bits, 0}.is_coarse(); });
  if (state.is_coarse) find_weight_sums(tile, state, reach);
}

BackwardScores ScoreGradients::scores(const RowWalk& walk, const State& state) {
  return {weights_,       d_scores_,  d_capped_, biases_.look_up(walk, &products_.lookahead()),
          state.lse_bits, state.means};
}

void ScoreGradients::find(const RowWalk& walk, const State& state) {
  products_.dots(walk, keys_, state.q_columns, weights_);
  products_.dots(walk, values_, state.d_out_columns, d_scores_);
  const BackwardScores own = scores(walk, state);
  kernels_.weigh_backward(walk.panel(), own);
  if (state.is_coarse)
    correct_weights(walk.panel(), own, [&](int lane) { return state.weight_sums[lane]; });
}

// Decoding a few queries adds up a dot product in another order than tiles do, and no other kernel
// spreads queries. A decoded chunk has the tiles' order, but not their short forms of the rule.
bool ScoreGradients::rounds_unlike_forward(const QueryTile& tile, const State& state) const {
  if (tile.sequence.queries.count <= kMostDecodedQueries) return true;
  const bool is_spread = state.q_columns.spread() > 1;
  if (op_.selection.is_per_query) return is_spread;
  return is_decoded_chunk_ && (is_spread || !op_.scores.is_plain());
}

// With huge terms, the lse of scores that were rounded otherwise may lie far from those that this
// kernel finds, so the lse of those is found anew.
void ScoreGradients::find_lse(const QueryTile& tile, const State& state, int64_t reach,
                              float* lse) {
  if (!rounds_unlike_forward(tile, state))
    return tile.for_each_query([&](int lane, int64_t index) { lse[lane] = op_.lse[index]; });
  float top[kGroupPositions], sum[kGroupPositions] = {}, rescale[kGroupPositions];
  std::fill_n(top, kGroupPositions, -kInfinity);
  for (RowWalk walk(tile, lanes(), reach); walk.advance();) {
    products_.dots(walk, keys_, state.q_columns, weights_);
    arithmetic_.weigh(walk.panel(), weights_, biases_.look_up(walk), {top, sum, rescale});
  }
  tile.for_each_query(
      [&](int lane, int64_t) { lse[lane] = SoftmaxState<>{top[lane], sum[lane]}.lse(); });
}

void ScoreGradients::find_statistics(const QueryTile& tile, State& state, int64_t reach) {
  const auto set = [&](int lane, QueryStatistics own) {
    state.lse_bits[lane] = own.lse_bits;
    state.means[lane] = own.mean;
  };
  for (int lane = 0; lane < kGroupPositions; ++lane) set(lane, QueryStatistics::blind());
  float lse[kGroupPositions], dots[kGroupPositions];
  find_lse(tile, state, reach, lse);
  kernels_.row_dots(tile.patch(op_.out), state.d_out.rows(), dots);
  tile.for_each_query([&](int lane, int64_t index) {
    set(lane, QueryStatistics::of(lse[lane], d_lse_[index], dots[lane]));
  });
}

void ScoreGradients::find_weight_sums(const QueryTile& tile, State& state, int64_t reach) {
  std::fill_n(state.weight_sums, kGroupPositions, 0.);
  for (RowWalk walk(tile, lanes(), reach); walk.advance();) {
    products_.dots(walk, keys_, state.q_columns, weights_);
    sum_weights(kernels_, walk.panel(), scores(walk, state),
                [&](int lane) -> double& { return state.weight_sums[lane]; });
  }
}

}  // namespace blocksparse::cpu
