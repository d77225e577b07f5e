#include "kernels/cpu/attention/per_query/backward.h"

#include "kernels/cpu/attention/coarse_lse.h"

namespace blocksparse::cpu {
namespace {

Tile tile_for(const Field& field, int lanes, Executor& executor) {
  const int64_t stride = tile_stride(field.words, lanes);
  return {executor.scratch<float>(kGroupPositions * stride), stride};
}

}  // namespace

ChunkBackward::ChunkBackward(const AttentionGrad& grad, const ChunkPlan& plan,
                             const Microkernels& kernels, Executor& executor)
    : grad_(grad),
      op_(grad.forward),
      kernels_(kernels),
      arithmetic_(kernels.arithmetic_for(op_.q.elements.dtype)),
      q_(0, op_.q, arithmetic_, kernels.lanes),
      d_out_(q_.end(), grad.d_out, arithmetic_, kernels.lanes),
      dq_(d_out_.end(), grad.dq, kernels.floats, kernels.lanes),
      walk_(op_, plan, dq_.end(), kernels, executor),
      products_(std::max(q_.words, d_out_.words), arithmetic_, kernels, executor),
      keys_(op_.k, Form::kAlong, arithmetic_, kernels.lanes, executor),
      values_(op_.v, Form::kAlong, arithmetic_, kernels.lanes, executor),
      q_rows_(tile_for(q_, kernels.lanes, executor)),
      d_out_rows_(tile_for(d_out_, kernels.lanes, executor)),
      weights_(executor.scratch<float>(op_.block_size() * kGroupPositions)),
      d_scores_(executor.scratch<float>(op_.block_size() * kGroupPositions)),
      by_query_(executor.scratch<float>(plan.most_queries())),
      statistics_(executor.scratch<QueryStatistics>(plan.most_members() + 1)),
      weight_sums_(executor.scratch<double>(plan.most_members() + 1)) {
  if (arithmetic_.packing > 1)
    keys_across_.emplace(op_.k, Form::kAcross, arithmetic_, kernels.lanes, executor);
}

void ChunkBackward::run(const Chunk& chunk, KeyGradients& gradients) {
  if (chunk.members() == 0) return;
  walk_.begin(chunk);
  std::fill_n(statistics_, walk_.spare() + 1, QueryStatistics::blind());
  is_coarse_ = false;
  for (int head = 0; head < chunk.heads; ++head) load(chunk, head);
  dq_.clear(walk_.records(), chunk.members());
  if (is_coarse_) find_weight_sums();
  KeyGradients::Sums sums{};
  walk_.run(
      [&](const Choosers::List& list) {
        keys_.load(walk_, list);
        values_.load(walk_, list);
        if (keys_across_) keys_across_->load(walk_, list);
        gradients.open_as_zero(list.block);
        sums = gradients.sums(list.block);
      },
      [&] { add_panel(sums); });
  for (int head = 0; head < chunk.heads; ++head) finish(chunk, head);
}

void ChunkBackward::load(const Chunk& chunk, int head) {
  const Tile d_out = d_out_.of_head(walk_.records(), chunk, head);
  arithmetic_.load_along(chunk.patch(op_.q, head), q_.of_head(walk_.records(), chunk, head));
  arithmetic_.load_along(chunk.patch(grad_.d_out, head), d_out);
  kernels_.row_dots(chunk.patch(op_.out, head), d_out_.as_patch(d_out, chunk.queries.count),
                    by_query_);
  chunk.for_each_query(head, [&](int query, int member, int64_t index) {
    statistics_[member] = QueryStatistics::of(op_.lse[index], grad_.d_lse[index], by_query_[query]);
    is_coarse_ |= statistics_[member].is_coarse();
  });
}

void ChunkBackward::find_weight_sums() {
  std::fill_n(weight_sums_, walk_.spare() + 1, 0.);
  walk_.run([&](const Choosers::List& list) { keys_.load(walk_, list); },
            [&] {
              products_.dots(walk_, keys_.tile(), q_, weights_);
              sum_weights(kernels_, walk_.panel(), scores(),
                          [&](int lane) -> double& { return weight_sums_[walk_.members()[lane]]; });
            });
}

BackwardScores ChunkBackward::scores() {
  for (int lane = 0; lane < walk_.panel().width; ++lane) {
    const QueryStatistics own = statistics_[walk_.members()[lane]];
    lse_bits_[lane] = own.lse_bits, means_[lane] = own.mean;
  }
  return {weights_, d_scores_, nullptr, walk_.biases(), lse_bits_, means_};
}

void ChunkBackward::add_panel(KeyGradients::Sums sums) {
  products_.dots(walk_, keys_.tile(), q_, weights_, q_rows_);
  products_.dots(walk_, values_.tile(), d_out_, d_scores_, d_out_rows_);
  const BackwardScores own = scores();
  kernels_.weigh_backward(walk_.panel(), own);
  if (is_coarse_)
    correct_weights(walk_.panel(), own,
                    [&](int lane) { return weight_sums_[walk_.members()[lane]]; });
  products_.sum_over_queries(walk_, weights_, d_out_, d_out_rows_, sums.values);
  products_.sum_over_queries(walk_, d_scores_, q_, q_rows_, sums.keys);
  products_.sum_over_keys(walk_, products_.across(walk_.panel(), d_scores_),
                          (keys_across_ ? *keys_across_ : keys_).tile(), dq_, nullptr);
}

void ChunkBackward::finish(const Chunk& chunk, int head) {
  const Tile dq = dq_.of_head(walk_.records(), chunk, head);
  const int queries = chunk.queries.count;
  kernels_.row_dots(dq_.as_patch(dq, queries),
                    q_.as_patch(q_.of_head(walk_.records(), chunk, head), queries), by_query_);
  chunk.for_each_query(head, [&](int query, int member, int64_t index) {
    const bool sees = !statistics_[member].is_blind();
    grad_.d_scale[index] = sees ? by_query_[query] : 0;
    by_query_[query] = sees ? op_.scale() : 0;
  });
  kernels_.store(dq, chunk.patch(grad_.dq, head), by_query_);
}

}  // namespace blocksparse::cpu
