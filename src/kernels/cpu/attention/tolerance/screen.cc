#include "kernels/cpu/attention/tolerance/screen.h"

#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {

Screen::Screen(const Attention& op, const InstructionSet& set, int64_t most_runs,
               Executor& executor)
    : op_(op),
      floats_(set.kernels->floats),
      kernels_(*set.screen),
      query_shape_(Form::kAlong, kGroupPositions, op.q.size, floats_, kernels_.lanes),
      key_shape_(Form::kAlong, kRunKeys, op.k.size, floats_, kernels_.lanes),
      value_shape_(Form::kAlong, kRunKeys, op.v.size, floats_, kernels_.lanes),
      rows_(executor.scratch<float>(query_shape_.area)),
      transposed_(executor.scratch<float>(query_shape_.area)),
      values_(executor.scratch<float>(value_shape_.area)),
      // To round a run costs more than to judge it, and the result is small.
      keys_(op, kRoundedRunWords + (kRunKeys + 1) * kernels_.words(op.k.size), kInfinity, executor),
      upper_(executor.scratch<float>(most_runs * kGroupPositions)),
      dropping_(executor.scratch<uint64_t>(most_runs)) {
  for (float** digits : {&queries_.digits, &queries_.fine_digits})
    *digits = executor.scratch<float>(kernels_.words(op.q.size) * kGroupPositions);
}

void Screen::begin(const QueryTile& tile) {
  query_shape_.fill(tile.patch(op_.q), rows_);
  const int64_t columns = round_up(op_.q.size, kernels_.lanes);
  floats_.load_transposed({{rows_, DType::kFloat32}, query_shape_.stride, kGroupPositions, columns},
                          {transposed_, kGroupPositions});
  kernels_.round_queries(transposed_, op_.q.size, op_.scale() * kLog2E, queries_);
  rule_ = {kLn2, op_.scores, tile.sequence.head};
  std::fill_n(lower_.top, kGroupPositions, kLowest);
  std::fill_n(lower_.sum, kGroupPositions, 0.f);
  std::fill_n(lower_.runs, kGroupPositions, 0.f);
  runs_ = 0;
}

const RoundedRun* Screen::rounded(const Sequence& sequence, const SeenRun& run) {
  return reinterpret_cast<const RoundedRun*>(keys_.get(sequence, run, [&](float* place) {
    key_shape_.fill(run_patch(sequence, op_.k, run), rows_);
    value_shape_.fill(run_patch(sequence, op_.v, run), values_);
    kernels_.round_run({rows_, key_shape_.stride}, {values_, value_shape_.stride}, run.place.keys,
                       op_.k.size, op_.v.size, reinterpret_cast<RoundedRun*>(place));
  }));
}

uint64_t Screen::judge(const Sequence& sequence, const SeenRun& run, uint64_t wanted) {
  float* upper = upper_ + runs_++ * kGroupPositions;
  if (wanted == 0) return std::fill_n(upper, kGroupPositions, kInfinity), 0;
  return kernels_.judge(queries_, rounded(sequence, run), op_.k.size, run.place, rule_, wanted,
                        upper, lower_);
}

void Screen::add_known_weight(int lane, SoftmaxState<> known) {
  known.merge({lower_.top[lane], lower_.sum[lane]});
  lower_.top[lane] = known.top, lower_.sum[lane] = known.sum;
}

const uint64_t* Screen::choose() {
  kernels_.choose(upper_, runs_, lower_, op_.tolerance(), kLeastScreenedKeys / run_length(op_),
                  kLeastDroppedShare, dropping_);
  return dropping_;
}

}  // namespace blocksparse::cpu
