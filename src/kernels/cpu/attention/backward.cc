// The fused backward kernel: runs the tasks of tiled/backward_tasks.h, a bundle of tiles at a time.
//
// A key block that several shares of a key head use is summed afterwards, in their order.
#include <atomic>
#include <memory>
#include <optional>
#include <tuple>

#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/attention/bias/relative_gradient.h"
#include "kernels/cpu/attention/key_gradients.h"
#include "kernels/cpu/attention/padding.h"
#include "kernels/cpu/attention/tiled/backward.h"
#include "kernels/cpu/attention/tiled/backward_tasks.h"
#include "kernels/cpu/attention/tiled/bundle.h"
#include "kernels/cpu/checks/sequences.h"
#include "kernels/cpu/runtime/parallel.h"

namespace blocksparse::cpu {
namespace {

// What the workers of one call share.
struct Job {
  const AttentionGrad& grad;
  TilePlan plan;
  std::vector<GradTask> tasks;
  std::vector<std::unique_ptr<KeyGradients>> kept;  // for each task, its sums if it is a share
  std::optional<RelativeGradients> relative = {};
  std::vector<int64_t> batches = {};
  std::atomic<int64_t> next_batch{0};
};

Sequence first_head_of(const Attention& op, const GradTask& task) {
  return {op, task.sequence, task.key_head * op.heads_per_key_head};
}

class Worker {
 public:
  Worker(Job& job, int bundle_size, const Microkernels& kernels, Executor& executor)
      : op_(job.grad.forward),
        job_(job),
        backward_(job.grad, kernels, executor),
        bundle_(backward_, bundle_size, executor),
        uses_(most_key_blocks(op_)) {
    if (std::find(job.kept.begin(), job.kept.end(), nullptr) != job.kept.end())
      own_.emplace(job.grad, uses_.size(), kernels, executor);
  }

  // Ignores the number that it is given and takes the first batch that is left, so that the threads
  // finish together.
  void operator()(int64_t) {
    const int64_t batch = job_.next_batch.fetch_add(1, std::memory_order_relaxed);
    const int64_t end = job_.batches[batch + 1];
    for (int64_t number = job_.batches[batch]; number < end; ++number)
      run(number, job_.tasks[number + 1 < end ? number + 1 : number]);
  }

 private:
  struct Steps {
    int64_t first, last;
  };

  // `next` is the task that follows, or the same one if that is not known.
  void run(int64_t number, const GradTask& next) {
    const GradTask& task = job_.tasks[number];
    const Sequence sequence = first_head_of(op_, task), later = first_head_of(op_, next);
    const BlockRange keys(sequence.keys, op_.block_size());
    KeyGradients& gradients = task.shares > 1 ? *job_.kept[number] : *own_;
    gradients.begin(sequence);
    int64_t first, end;  // in C++17, a lambda may not capture a structured binding
    std::tie(first, end) = survey(task, sequence, keys);
    for (int block = keys.first; block < keys.end && task.share == 0; ++block) {
      if (uses_[block - keys.first].last < 0) gradients.write(sequence, block);
    }
    const auto retire = [&](uint32_t block, int64_t step) {
      const Steps& uses = uses_[block - keys.first];
      if (uses.last != step) return;
      if (uses.first < first) return gradients.open_as_zero(block);  // for the final sum to write
      gradients.write(sequence, block);
      gradients.close(block);
    };
    backward_.sum_into(gradients, job_.relative ? job_.relative->begin(number) : nullptr);
    const int64_t horizon = end + (&next != &task && next.share == 0 ? steps_of(later) : 0);
    const auto tile = [&](int64_t n) {
      return n < end ? tile_at(sequence, n) : tile_at(later, n - end);
    };
    for (int64_t step = first; step < end;) {
      const int64_t stop = bundle_.run(backward_, step, end, horizon, tile);
      for (int n = 0; step < stop; ++n, ++step)
        bundle_.tile(n).for_each_block([&](uint32_t block) { retire(block, step); });
    }
  }

  int64_t steps_of(const Sequence& sequence) const {
    return job_.plan.tiles(sequence.index) * op_.heads_per_key_head;
  }

  // The steps go tile by tile, and within a tile through the heads that share the key head. So a
  // key block is soon done with, and its sums can be written.
  QueryTile tile_at(const Sequence& sequence, int64_t step) const {
    const int64_t heads = op_.heads_per_key_head;
    return {sequence.sharer(step % heads), job_.plan, step / heads};
  }

  // Notes the steps that use each key block, and returns where this task's steps begin and end.
  std::pair<int64_t, int64_t> survey(const GradTask& task, const Sequence& sequence,
                                     BlockRange keys) {
    const int64_t steps = steps_of(sequence);
    std::fill_n(uses_.begin(), keys.count(), Steps{steps, -1});
    int64_t total = 0;
    for (int64_t step = 0; step < steps; ++step) {
      const QueryTile tile = tile_at(sequence, step);
      total += tile.cost();
      tile.for_each_block([&](uint32_t block) {
        Steps& uses = uses_[block - keys.first];
        uses = {std::min(uses.first, step), step};
      });
    }
    if (task.shares == 1) return {0, steps};
    int64_t first = 0, end = 0;
    for (int64_t step = 0, before = 0; step < steps; ++step) {
      const int64_t share = before * task.shares / total;
      first += share < task.share;
      end += share <= task.share;
      before += tile_at(sequence, step).cost();
    }
    return {first, end};
  }

  const Attention& op_;
  Job& job_;
  TileBackward backward_;
  Bundle<TileBackward> bundle_;
  std::vector<Steps> uses_;  // for each block of the sequence's keys
  std::optional<KeyGradients> own_;
};

// Adds up the shares that begin with task `first`, for the `nth` block of their keys.
void sum_shares(Job& job, int64_t first, int nth) {
  const Attention& op = job.grad.forward;
  const GradTask& task = job.tasks[first];
  const Sequence sequence = first_head_of(op, task);
  const BlockRange keys(sequence.keys, op.block_size());
  if (nth >= keys.count()) return;
  const int block = keys.first + nth;
  KeyGradients& total = KeyGradients::total(
      block, task.shares, [&](int share) -> auto& { return *job.kept[first + share]; });
  if (total.has(block)) total.write(sequence, block);
}

}  // namespace

void run(const AttentionGrad& grad, const InstructionSet& set, Executor& executor) {
  const Attention& op = grad.forward;
  const double live_blocks = check_sequences(op);
  const double work =
      live_blocks * op.block_size() * op.block_size() * kBackwardWork * (op.k.size + op.v.size);
  Job job{grad, TilePlan(op), {}, {}};
  job.tasks = grad_tasks(op, job.plan, work, executor.threads());
  job.batches = batches_of(job.tasks, executor.threads());
  std::vector<int64_t> first_shares;
  for (const GradTask& task : job.tasks) {
    auto& kept = job.kept.emplace_back();
    if (task.shares == 1) continue;
    if (task.share == 0) first_shares.push_back(job.kept.size() - 1);
    const BlockRange keys(op.placement(task.sequence).keys, op.block_size());
    kept = std::make_unique<KeyGradients>(grad, keys.count(), *set.kernels, executor);
  }
  if (grad.d_alibi_slopes) job.relative.emplace(grad, job.tasks, executor);
  const int bundled = bundle_size(op, job.plan, live_blocks, TileBackward::footprint(op));
  write_padding(grad);
  parallel_for(executor, job.batches.size() - 1, work,
               [&] { return Worker(job, bundled, *set.kernels, executor); });

  const int64_t blocks = most_key_blocks(op);
  const auto sum = [&](int64_t at) { sum_shares(job, first_shares[at / blocks], at % blocks); };
  parallel_for(executor, first_shares.size() * blocks, work * kWorkOfSummingShares,
               [&] { return sum; });
  if (job.relative) job.relative->write(executor);
}

}  // namespace blocksparse::cpu
