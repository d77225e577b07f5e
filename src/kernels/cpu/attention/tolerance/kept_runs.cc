#include "kernels/cpu/attention/tolerance/kept_runs.h"

#include <numeric>

#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {
namespace {

// The workers together may take as much as k and v would in float32.
double budget(const Attention& op, int threads) {
  const double keys = 1.0 * op.sequences * op.k.heads * most_key_blocks(op) * op.block_size();
  return std::max<double>(kKeptRunBytes, keys * (op.k.size + op.v.size) * sizeof(float) / threads);
}

}  // namespace

KeptRuns::KeptRuns(const Attention& op, const Microkernels& kernels, Executor& executor)
    : op_(op),
      kernels_(kernels),
      arithmetic_(kernels.arithmetic_for(op.q.elements.dtype)),
      query_shape_(Form::kAlong, kGroupPositions, op.q.size, arithmetic_, kernels.lanes),
      key_shape_(Form::kAlong, kRunKeys, op.k.size, arithmetic_, kernels.lanes),
      value_shape_(Form::kAcross, kRunKeys, op.v.size, arithmetic_, kernels.lanes),
      depth_(round_up(arithmetic_.words(op.k.size), 4)),
      queries_(executor.scratch<float>(query_shape_.area)),
      key_rows_(executor.scratch<float>(key_shape_.area)),
      operands_(op, depth_ * kRunKeys + value_shape_.area, budget(op, executor.threads()),
                executor),
      totals_{executor.scratch<float>(kGroupPositions),
              executor.scratch<float>(kGroupPositions * kernels.lanes),
              {}} {}

void KeptRuns::begin(const QueryTile& tile, Tile sums) {
  query_shape_.fill(tile.patch(op_.q), queries_);
  totals_.values = sums;
  std::fill_n(totals_.top, kGroupPositions, kLowest);
  std::fill_n(totals_.weights, kGroupPositions * kernels_.lanes, 0.f);
  std::fill_n(sums.data, tile.lane_count * sums.stride, 0.f);
}

void KeptRuns::add(const Sequence& sequence, const SeenRun& run, uint64_t lanes, int next_start) {
  const int64_t key_words = depth_ * kRunKeys;
  const float* keys = operands_.get(sequence, run, [&](float* place) {
    key_shape_.fill(run_patch(sequence, op_.k, run), key_rows_);
    kernels_.floats.load_transposed(
        {{key_rows_, DType::kFloat32}, key_shape_.stride, kRunKeys, depth_}, {place, kRunKeys});
    value_shape_.fill(run_patch(sequence, op_.v, run), place + key_words);
  });
  const float* upcoming = operands_.place(next_start);
  arithmetic_.add_kept_run({run.place,
                            lanes,
                            lanes & ~run.whole ? run.visible : nullptr,
                            {queries_, query_shape_.stride},
                            keys,
                            {const_cast<float*>(keys) + key_words, value_shape_.stride},
                            depth_,
                            round_up(op_.v.size, kernels_.lanes),
                            upcoming,
                            upcoming + key_words},
                           totals_);
}

SoftmaxState<> KeptRuns::softmax(int lane) const {
  const float* weights = totals_.weights + lane * kernels_.lanes;
  const float sum = std::reduce(weights, weights + kernels_.lanes);
  return {sum == 0 ? -kInfinity : totals_.top[lane], sum};
}

}  // namespace blocksparse::cpu
