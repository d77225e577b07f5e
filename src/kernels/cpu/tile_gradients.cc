#include "kernels/cpu/tile_gradients.h"

namespace blocksparse::cpu {
namespace {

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

TileGradients::TileGradients(const AttentionGrad& grad, const Microkernels& kernels,
                             Executor& executor)
    : grad_(grad),
      op_(grad.forward),
      kernels_(kernels),
      arithmetic_(kernels.arithmetic_for(op_.q.elements.dtype)),
      products_(arithmetic_, kernels.lanes, executor),
      keys_(op_, op_.k, Form::kAlong, arithmetic_, kernels.lanes, executor),
      values_(op_, op_.v, Form::kAlong, arithmetic_, kernels.lanes, executor),
      q_transposed_(op_, op_.q, Form::kTransposed, arithmetic_, kernels.lanes, executor),
      q_(op_, op_.q, Form::kAcross, arithmetic_, kernels.lanes, executor),
      d_out_transposed_(op_, grad.d_out, Form::kTransposed, arithmetic_, kernels.lanes, executor),
      d_out_(op_, grad.d_out, Form::kAcross, arithmetic_, kernels.lanes, executor),
      dq_(op_, grad.dq, Form::kAlong, kernels.floats, kernels.lanes, executor),
      weights_(executor.scratch<float>(kPanelScores)),
      d_scores_(executor.scratch<float>(kPanelScores)) {
  if (arithmetic_.packing > 1)
    keys_across_.emplace(op_, op_.k, Form::kAcross, arithmetic_, kernels.lanes, executor);
}

void TileGradients::look_ahead(const QueryTile& tile, const QueryTile& next) {
  Lookahead& lookahead = products_.lookahead();
  lookahead.count = 0;
  for (const Dense* input : {&op_.q, &op_.out, &grad_.d_out}) expect(lookahead, next, *input);
  expect(lookahead, tile, grad_.dq);
  next.for_each_block([&](uint32_t block) {
    keys_.announce(next.sequence, block, lookahead);
    values_.announce(next.sequence, block, lookahead);
  });
}

void TileGradients::add(const QueryTile& tile, KeyGradients& gradients) {
  const Statistics statistics = statistics_of(tile);
  const Tile q_transposed = q_transposed_.load(tile), q = q_.load(tile);
  const Tile d_out_transposed = d_out_transposed_.load(tile), d_out = d_out_.load(tile);
  const Tile dq = dq_.room(tile);
  float corrections[kGroupPositions];
  const bool is_coarse = find_corrections(tile, q_transposed, statistics, corrections);

  KeyTiles& keys_across = keys_across_ ? *keys_across_ : keys_;
  RowWalk walk(tile, kernels_.lanes,
               std::min({keys_.slots(), keys_across.slots(), values_.slots()}));
  while (walk.advance()) {
    products_.dots(walk, keys_, q_transposed, weights_);
    products_.dots(walk, values_, d_out_transposed, d_scores_);
    kernels_.weigh_backward(walk.panel(), weights_, d_scores_, statistics.lse_bits,
                            statistics.means);
    if (is_coarse) {
      for_each_score(walk, [&](int at, int slot) {
        weights_[at] *= corrections[slot];
        d_scores_[at] *= corrections[slot];
      });
    }
    products_.sum_over_keys(walk, d_scores_, keys_across, dq, nullptr);
    add_to_keys(walk, q, d_out, gradients);
  }
  write_queries(walk, dq, statistics);
}

TileGradients::Statistics TileGradients::statistics_of(const QueryTile& tile) const {
  float dots[kGroupPositions];
  tile.for_each_run([&](int slot, const Extent& queries) {
    kernels_.row_dots(tile.patch(op_.out, queries), tile.patch(grad_.d_out, queries), dots + slot);
  });
  Statistics all;
  const auto set = [&](int slot, QueryStatistics own) {
    all.lse_bits[slot] = own.lse_bits;
    all.means[slot] = own.mean;
  };
  for (int slot = 0; slot < kGroupPositions; ++slot) set(slot, QueryStatistics::blind());
  tile.for_each_query([&](int slot, int64_t index) {
    set(slot, QueryStatistics::of(op_.lse[index], grad_.d_lse[index], dots[slot]));
  });
  return all;
}

// The factors for the weights of queries whose lse is coarse. False if there is no such query.
bool TileGradients::find_corrections(const QueryTile& tile, Tile q_transposed,
                                     const Statistics& statistics, float* corrections) {
  const float* lse_bits = statistics.lse_bits;
  const auto is_coarse = [](float lse) { return QueryStatistics{lse, 0}.is_coarse(); };
  if (std::none_of(lse_bits, lse_bits + tile.slots, is_coarse)) return false;
  double sums[kGroupPositions] = {};
  std::fill_n(d_scores_, kPanelScores, 0.f);
  for (RowWalk walk(tile, kernels_.lanes, keys_.slots()); walk.advance();) {
    ScorePanel undropped = walk.panel();
    undropped.dropout = {};
    products_.dots(walk, keys_, q_transposed, weights_);
    kernels_.weigh_backward(undropped, weights_, d_scores_, lse_bits, statistics.means);
    for_each_score(walk, [&](int at, int slot) { sums[slot] += weights_[at]; });
  }
  for (int slot = 0; slot < kGroupPositions; ++slot)
    corrections[slot] = is_coarse(lse_bits[slot]) ? QueryStatistics::correction(sums[slot]) : 1;
  return true;
}

void TileGradients::add_to_keys(const RowWalk& walk, Tile q, Tile d_out, KeyGradients& gradients) {
  PanelProducts::Target dk[kPanelRuns], dv[kPanelRuns];
  for (int n = 0; n < walk.panel().run_count; ++n) {
    const KeyRun& run = walk.begin()[n];
    const uint32_t block = walk.block_of(run);
    if (run.keys < op_.block_size()) gradients.open_as_zero(block);
    const bool accumulate = gradients.has(block);
    const auto [keys, values] = gradients.open(block);
    const int row = walk.row_in_block(run);
    dk[n] = {{keys.data + row * keys.stride, keys.stride}, accumulate};
    dv[n] = {{values.data + row * values.stride, values.stride}, accumulate};
  }
  products_.sum_over_queries(walk, d_scores_, q, op_.k.size, dk);
  products_.sum_over_queries(walk, weights_, d_out, op_.v.size, dv);
}

// After the walk's end.
void TileGradients::write_queries(const RowWalk& walk, Tile dq,
                                  const Statistics& statistics) const {
  const QueryTile& tile = walk.tile();
  float dots[kGroupPositions], factors[kGroupPositions];
  tile.for_each_run([&](int slot, const Extent& queries) {
    const Elements first{dq.data + slot * dq.stride, DType::kFloat32};
    kernels_.row_dots({first, dq.stride, queries.count, op_.q.size}, tile.patch(op_.q, queries),
                      dots + slot);
  });
  tile.for_each_query([&](int slot, int64_t index) {
    const bool sees = (walk.started() >> slot / kUnit & 1) &&
                      !QueryStatistics{statistics.lse_bits[slot], 0}.is_blind();
    factors[slot] = sees ? op_.scale() : 0;
    grad_.d_scale[index] = sees ? dots[slot] : 0;
  });
  store_slots(kernels_, dq, tile, grad_.dq, factors);
}

}  // namespace blocksparse::cpu
