#include "kernels/cpu/attention/bias/relative_gradient.h"

#include <algorithm>

#include "kernels/cpu/runtime/parallel.h"

namespace blocksparse::cpu {
namespace {

constexpr int kMargin = LagSums::kMargin;

LagSums lags_of(const Placement& sequence, int reach) {
  const int shift = sequence.q_shift - sequence.k_shift;
  const int least = clamp(sequence.queries.first - sequence.keys.end() + shift, -reach, reach);
  return {nullptr, least,
          clamp(sequence.queries.end() - sequence.keys.first + shift, least, reach)};
}

int size_with_margins(const LagSums& sums) { return sums.most - sums.least + 1 + 2 * kMargin; }

}  // namespace

RelativeGradients::RelativeGradients(const AttentionGrad& grad, const std::vector<GradTask>& tasks,
                                     Executor& executor)
    : grad_(grad), op_(grad.forward), tasks_of_(op_.batch * op_.k.heads) {
  for (size_t number = 0; number < tasks.size(); ++number) {
    const GradTask& task = tasks[number];
    const int64_t sample = op_.is_packed() ? 0 : task.sequence;
    tasks_of_[sample * op_.k.heads + task.key_head].push_back(number);
    const LagSums lags = lags_of(op_.placement(task.sequence), op_.scores.biases.relative.reach);
    sums_.insert(sums_.end(), op_.heads_per_key_head, {lags, 0});
  }
  if (!grad.d_relative_bias) return;
  for (const RelativeSums& sums : sums_) doubles_ += size_with_margins(sums.relative);
  double* memory = executor.scratch<double>(doubles_);
  for (RelativeSums& sums : sums_) {
    sums.relative.at_least = memory + kMargin;
    memory += size_with_margins(sums.relative);
  }
}

RelativeSums* RelativeGradients::begin(int64_t task) {
  RelativeSums* first = &sums_[task * op_.heads_per_key_head];
  if (grad_.d_relative_bias) {
    std::fill_n(first->relative.at_least - kMargin,
                op_.heads_per_key_head * size_with_margins(first->relative), 0.0);
  }
  return first;
}

void RelativeGradients::write(Executor& executor) const {
  const int64_t heads = op_.q.heads, size = op_.scores.biases.relative.size();
  const double work = kWorkPerSummedDouble * (doubles_ + op_.batch * heads * size);
  parallel_for(executor, op_.batch * heads, work, [&] {
    return [this, heads, totals = executor.scratch<double>(size + 1)](int64_t row) {
      write(row / heads, row % heads, totals);
    };
  });
}

// `totals` is room for one head's relative_bias.
void RelativeGradients::write(int64_t sample, int64_t head, double* totals) const {
  const RelativeBias& relative = op_.scores.biases.relative;
  const int64_t group = op_.heads_per_key_head, row = sample * op_.q.heads + head;
  std::fill_n(totals, relative.size(), 0.0);
  double slope = 0;
  for (const int64_t task : tasks_of_[sample * op_.k.heads + head / group]) {
    const RelativeSums& sums = sums_[task * group + head % group];
    slope += sums.slope;
    if (!grad_.d_relative_bias) continue;
    const auto [at_least, least, most] = sums.relative;
    for (int lag = least - kMargin; lag <= most + kMargin; ++lag)
      totals[relative.reach - clamp(lag, least, most)] += at_least[lag - least];
  }
  grad_.d_alibi_slopes[row] = slope;
  if (grad_.d_relative_bias)
    std::copy_n(totals, relative.size(), grad_.d_relative_bias + row * relative.size());
}

}  // namespace blocksparse::cpu
