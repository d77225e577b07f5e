#include "kernels/cpu/attention/tiled/backward.h"

namespace blocksparse::cpu {

TileBackward::TileBackward(const AttentionGrad& grad, const Microkernels& kernels,
                           Executor& executor)
    : grad_(grad),
      op_(grad.forward),
      kernels_(kernels),
      arithmetic_(kernels.arithmetic_for(op_.q.elements.dtype)),
      scores_(op_, grad.d_out, grad.d_lse, grad.d_alibi_slopes, kernels, executor) {
  if (arithmetic_.packing > 1)
    keys_across_.emplace(op_, op_.k, Form::kAcross, arithmetic_, lanes(), executor);
}

TileBackward::State TileBackward::state(Executor& executor) const {
  const auto operand = [&](const Dense& source, Form form, const Arithmetic& arithmetic) {
    return QueryOperand(op_, source, form, arithmetic, lanes(), executor);
  };
  State state{scores_.state(executor), operand(grad_.dq, Form::kAlong, kernels_.floats)};
  if (keys_across_) {
    state.q_across.emplace(operand(op_.q, Form::kAcross, arithmetic_));
    state.d_out_across.emplace(operand(grad_.d_out, Form::kAcross, arithmetic_));
  }
  return state;
}

void TileBackward::look_ahead(const QueryTile& next) {
  const bool is_cached = !is_streamed(op_, grad_.dq);
  if (is_cached) expect(lookahead(), next, grad_.dq);
  if (is_cached && next.sequence.keys.count <= kShortSequenceKeys)
    return scores_.look_ahead(next, {&grad_.dk, &grad_.dv, &op_.k, &op_.v});
  scores_.look_ahead(next, {&op_.k, &op_.v});
}

void TileBackward::begin(const QueryTile& tile, State& state) {
  scores_.begin(tile, state.scores, reach());
  state.dq.make_room(tile.lane_count);
  if (!state.q_across) return;
  state.q_across->load(state.scores.q.rows());
  state.d_out_across->load(state.scores.d_out.rows());
}

void TileBackward::add(const RowWalk& walk, const State& state) {
  scores_.find(walk, state.scores);
  if (relative_sums_) add_to_relative_sums(walk);
  PanelProducts& products = scores_.products();
  products.sum_over_keys(walk, products.across(walk.panel(), scores_.d_scores()), keys_across(),
                         state.dq.tile(), nullptr);
  add_to_keys(walk, state);
}

void TileBackward::finish(const RowWalk& walk, const State& state) const {
  const QueryTile& tile = walk.tile();
  const auto sees = [&](int lane) {
    return (walk.started() >> lane / kUnit & 1) &&
           !QueryStatistics{state.scores.lse_bits[lane], 0}.is_blind();
  };
  float dots[kGroupPositions];
  kernels_.row_dots(state.dq.rows(), state.scores.q.rows(), dots);
  tile.for_each_query(
      [&](int lane, int64_t index) { grad_.d_scale[index] = sees(lane) ? dots[lane] : 0; });
  float factors[kGroupPositions];
  for_each_bit(tile.filled, [&](int lane) { factors[lane] = sees(lane) ? op_.scale() : 0; });
  kernels_.store(state.dq.tile(), tile.patch(grad_.dq), factors);
}

void TileBackward::add_to_relative_sums(const RowWalk& walk) {
  RelativeSums& sums = relative_sums_[walk.tile().sequence.head % op_.heads_per_key_head];
  if (grad_.d_relative_bias) kernels_.sum_by_lag(walk.panel(), scores_.d_biases(), sums.relative);
  if (op_.scores.alibi_slopes)
    sums.slope -= kernels_.sum_times_distance(walk.panel(), scores_.d_biases());
}

void TileBackward::add_to_keys(const RowWalk& walk, const State& state) {
  PanelProducts::Target dk[kPanelRuns], dv[kPanelRuns];
  for (int n = 0; n < walk.panel().run_count; ++n) {
    const KeyRun& run = walk.begin()[n];
    const uint32_t block = walk.block_of(run);
    const int row = walk.row_in_block(run);
    const bool accumulate = gradients_->open(block, row, run.keys);
    const auto [keys, values] = gradients_->sums(block);
    dk[n] = {{keys.data + row * keys.stride, keys.stride}, accumulate};
    dv[n] = {{values.data + row * values.stride, values.stride}, accumulate};
    if (!prefetches_next_panel(walk, scores_.keys())) continue;
    const KeyGradients::Sums later = gradients_->sums(walk.block_after(run));
    dk[n].upcoming = later.keys.data + row * keys.stride;
    dv[n].upcoming = later.values.data + row * values.stride;
  }
  const QueryOperand& q = state.q_across ? *state.q_across : state.scores.q;
  const QueryOperand& d_out = state.d_out_across ? *state.d_out_across : state.scores.d_out;
  scores_.products().sum_over_queries(walk, scores_.d_scores(), q.tile(), op_.k.size, dk);
  scores_.products().sum_over_queries(walk, scores_.weights(), d_out.tile(), op_.v.size, dv);
}

}  // namespace blocksparse::cpu
