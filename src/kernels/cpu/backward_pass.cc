#include "kernels/cpu/backward_pass.h"

#include <cmath>

#include "kernels/cpu/decoding.h"

namespace blocksparse::cpu {
namespace {

bool is_coarse(float lse_bits) { return QueryStatistics{lse_bits, 0}.is_coarse(); }

// Calls visit(its place in the panel, its slot).
template <class Visit>
void for_each_score(const RowWalk& walk, Visit visit) {
  int row = 0;
  for (const KeyRun& run : walk) {
    for (const int end = row + run.keys; row < end; ++row) {
      for_each_stretch(run.seeing, 0, [&](int first, int slots) {
        for (int slot = first; slot < first + slots; ++slot)
          visit(row * walk.panel().width + slot, slot);
      });
    }
  }
}

}  // namespace

BackwardPass::BackwardPass(const AttentionGrad& grad, const Microkernels& kernels,
                           Executor& executor)
    : grad_(grad),
      op_(grad.forward),
      kernels_(kernels),
      arithmetic_(kernels.arithmetic_for(op_.q.elements.dtype)),
      products_(arithmetic_, lanes(), executor),
      keys_(op_, op_.k, Form::kAlong, arithmetic_, lanes(), executor),
      values_(op_, op_.v, Form::kAlong, arithmetic_, lanes(), executor),
      weights_(executor.scratch<float>(kPanelScores)),
      d_scores_(executor.scratch<float>(kPanelScores)) {
  if (arithmetic_.packing > 1)
    keys_across_.emplace(op_, op_.k, Form::kAcross, arithmetic_, lanes(), executor);
}

BackwardPass::State BackwardPass::state(Executor& executor) const {
  const auto operand = [&](const Dense& source, Form form, const Arithmetic& arithmetic) {
    return QueryOperand(op_, source, form, arithmetic, lanes(), executor);
  };
  return {operand(op_.q, Form::kTransposed, arithmetic_),
          operand(op_.q, Form::kAcross, arithmetic_),
          operand(grad_.d_out, Form::kTransposed, arithmetic_),
          operand(grad_.d_out, Form::kAcross, arithmetic_),
          operand(grad_.dq, Form::kAlong, kernels_.floats)};
}

void BackwardPass::look_ahead(const QueryTile& tile, const QueryTile& next) {
  for (const Dense* input : {&op_.q, &op_.out, &grad_.d_out}) expect(lookahead(), next, *input);
  expect(lookahead(), tile, grad_.dq);
  announce_later(next, keys_, values_, lookahead());
}

void BackwardPass::begin(const QueryTile& tile, State& state) {
  for (QueryOperand* operand :
       {&state.q_transposed, &state.q, &state.d_out_transposed, &state.d_out})
    operand->load(tile);
  state.dq.make_room(tile);
  find_statistics(tile, state);
  state.is_coarse = std::any_of(state.lse_bits, state.lse_bits + tile.slots, is_coarse);
  if (state.is_coarse) find_corrections(tile, state);
}

void BackwardPass::add(const RowWalk& walk, const State& state) {
  products_.dots(walk, keys_, state.q_transposed.tile(), weights_);
  announce_next(walk, keys_, values_, lookahead());
  products_.dots(walk, values_, state.d_out_transposed.tile(), d_scores_);
  kernels_.weigh_backward(walk.panel(), weights_, d_scores_, state.lse_bits, state.means);
  if (state.is_coarse) {
    for_each_score(walk, [&](int at, int slot) {
      weights_[at] *= state.corrections[slot];
      d_scores_[at] *= state.corrections[slot];
    });
  }
  products_.sum_over_keys(walk, d_scores_, keys_across(), state.dq.tile(), nullptr);
  add_to_keys(walk, state);
}

void BackwardPass::finish(const RowWalk& walk, const State& state) const {
  const QueryTile& tile = walk.tile();
  const Tile dq = state.dq.tile();
  float dots[kGroupPositions], factors[kGroupPositions];
  tile.for_each_run([&](int slot, const Extent& queries) {
    const Elements first{dq.data + slot * dq.stride, DType::kFloat32};
    kernels_.row_dots({first, dq.stride, queries.count, op_.q.size}, tile.patch(op_.q, queries),
                      dots + slot);
  });
  tile.for_each_query([&](int slot, int64_t index) {
    const bool sees = (walk.started() >> slot / kUnit & 1) &&
                      !QueryStatistics{state.lse_bits[slot], 0}.is_blind();
    factors[slot] = sees ? op_.scale() : 0;
    grad_.d_scale[index] = sees ? dots[slot] : 0;
  });
  store_slots(kernels_, dq, tile, grad_.dq, factors);
}

// Decoding adds up a dot product in another order than tiles do. With huge terms, its lse may lie
// far from the scores that this pass finds, so the lse of those is found anew.
void BackwardPass::find_lse(const QueryTile& tile, const State& state, float* lse) {
  if (tile.sequence.queries.count > kMostDecodedQueries)
    return tile.for_each_query([&](int slot, int64_t index) { lse[slot] = op_.lse[index]; });
  float top[kGroupPositions], sum[kGroupPositions] = {}, rescale[kGroupPositions];
  std::fill_n(top, kGroupPositions, -kInfinity);
  for (RowWalk walk(tile, lanes(), reach()); walk.advance();) {
    products_.dots(walk, keys_, state.q_transposed.tile(), weights_);
    kernels_.weigh(walk.panel(), weights_, {top, sum, rescale});
  }
  tile.for_each_query(
      [&](int slot, int64_t) { lse[slot] = (top[slot] + std::log2(sum[slot])) * kLn2; });
}

void BackwardPass::find_statistics(const QueryTile& tile, State& state) {
  float lse[kGroupPositions], dots[kGroupPositions];
  find_lse(tile, state, lse);
  tile.for_each_run([&](int slot, const Extent& queries) {
    kernels_.row_dots(tile.patch(op_.out, queries), tile.patch(grad_.d_out, queries), dots + slot);
  });
  const auto set = [&](int slot, QueryStatistics own) {
    state.lse_bits[slot] = own.lse_bits;
    state.means[slot] = own.mean;
  };
  for (int slot = 0; slot < kGroupPositions; ++slot) set(slot, QueryStatistics::blind());
  tile.for_each_query([&](int slot, int64_t index) {
    set(slot, QueryStatistics::of(lse[slot], grad_.d_lse[index], dots[slot]));
  });
}

void BackwardPass::find_corrections(const QueryTile& tile, State& state) {
  double sums[kGroupPositions] = {};
  std::fill_n(d_scores_, kPanelScores, 0.f);
  for (RowWalk walk(tile, lanes(), reach()); walk.advance();) {
    ScorePanel undropped = walk.panel();
    undropped.dropout = {};
    products_.dots(walk, keys_, state.q_transposed.tile(), weights_);
    kernels_.weigh_backward(undropped, weights_, d_scores_, state.lse_bits, state.means);
    for_each_score(walk, [&](int at, int slot) { sums[slot] += weights_[at]; });
  }
  for (int slot = 0; slot < kGroupPositions; ++slot) {
    state.corrections[slot] =
        is_coarse(state.lse_bits[slot]) ? QueryStatistics::correction(sums[slot]) : 1;
  }
}

void BackwardPass::add_to_keys(const RowWalk& walk, const State& state) {
  PanelProducts::Target dk[kPanelRuns], dv[kPanelRuns];
  for (int n = 0; n < walk.panel().run_count; ++n) {
    const KeyRun& run = walk.begin()[n];
    const uint32_t block = walk.block_of(run);
    if (run.keys < op_.block_size()) gradients_->open_as_zero(block);
    const bool accumulate = gradients_->has(block);
    const auto [keys, values] = gradients_->open(block);
    const int row = walk.row_in_block(run);
    dk[n] = {{keys.data + row * keys.stride, keys.stride}, accumulate};
    dv[n] = {{values.data + row * values.stride, values.stride}, accumulate};
  }
  products_.sum_over_queries(walk, d_scores_, state.q.tile(), op_.k.size, dk);
  products_.sum_over_queries(walk, weights_, state.d_out.tile(), op_.v.size, dv);
}

}  // namespace blocksparse::cpu
