// The tasks of the backward kernel. As long as there is a key head for every thread, a task is a
// whole key head. The chunks of the remaining heads are dealt out to shares, whose sums for the
// keys are then added up in order.
#include "kernels/cpu/attention/padding.h"
#include "kernels/cpu/attention/per_query/backward.h"
#include "kernels/cpu/attention/per_query/forward.h"
#include "kernels/cpu/checks/sequences.h"
#include "kernels/cpu/runtime/parallel.h"

namespace blocksparse::cpu {
namespace {

class KeyHeads {
 public:
  KeyHeads(const AttentionGrad& grad, const Microkernels& kernels, Executor& executor)
      : grad_(grad), op_(grad.forward), kernels_(kernels), executor_(executor) {
    gradients_.reserve(executor.threads());
  }

  void run_whole(int64_t count) {
    const ChunkPlan plan(op_, 1);
    int workers = 0;
    parallel_for(executor_, count, work(plan, count), [&] {
      return [&, backward = ChunkBackward(grad_, plan, kernels_, executor_),
              &sums = gradients(workers++)](int64_t key_head) mutable {
        const Sequence sequence = plan.chunk(key_head, 0).sequence;
        sums.begin(sequence);
        for (int64_t n = 0; n < plan.per_key_head(); ++n)
          backward.run(plan.chunk(key_head, n), sums);
        const BlockRange keys(sequence.keys, op_.block_size());
        for (int block = keys.first; block < keys.end; ++block) {
          sums.write(sequence, block);
          sums.close(block);
        }
      };
    });
  }

  // For fewer key heads than threads. It leaves the sums open.
  void run_in_shares(int64_t first, int count) {
    const int most_shares = std::min(executor_.threads() / count, kMostChunkShares);
    const ChunkPlan plan(op_, most_shares);
    const int shares = std::min<int64_t>(most_shares, plan.per_key_head());
    gradients(count * shares - 1);
    parallel_for(executor_, count * shares, work(plan, count), [&] {
      return [&, backward = ChunkBackward(grad_, plan, kernels_, executor_)](int64_t task) mutable {
        const int64_t key_head = first + task / shares;
        gradients_[task].begin(plan.chunk(key_head, 0).sequence);
        for (int64_t n = task % shares; n < plan.per_key_head(); n += shares)
          backward.run(plan.chunk(key_head, n), gradients_[task]);
      };
    });
    const int64_t blocks = op_.keys.blocks;
    parallel_for(executor_, count * blocks, work(plan, count) * kWorkOfSummingShares, [&] {
      return [&](int64_t at) {
        write_total(plan.chunk(first + at / blocks, 0).sequence, at % blocks,
                    &gradients_[at / blocks * shares], shares);
      };
    });
  }

 private:
  double work(const ChunkPlan& plan, int64_t key_heads) const {
    return kBackwardWork * plan.work() * key_heads / (op_.sequences * op_.k.heads);
  }

  KeyGradients& gradients(size_t number) {
    while (gradients_.size() <= number)
      gradients_.emplace_back(grad_, op_.keys.blocks, kernels_, executor_);
    return gradients_[number];
  }

  void write_total(const Sequence& sequence, int block, KeyGradients* sums, int shares) const {
    const BlockRange keys(sequence.keys, op_.block_size());
    if (block < keys.first || block >= keys.end) return;
    KeyGradients::total(block, shares, [&](int n) -> auto& {
      return sums[n];
    }).write(sequence, block);
  }

  const AttentionGrad& grad_;
  const Attention& op_;
  const Microkernels& kernels_;
  Executor& executor_;
  std::vector<KeyGradients> gradients_;  // at most one for each thread
};

}  // namespace

void run_per_query(const AttentionGrad& grad, const InstructionSet& set, Executor& executor) {
  const Attention& op = grad.forward;
  check_places(op);
  write_padding(grad);
  const int64_t count = op.sequences * op.k.heads, rest = count % executor.threads();
  KeyHeads key_heads(grad, *set.kernels, executor);
  key_heads.run_whole(count - rest);
  if (rest > 0) key_heads.run_in_shares(count - rest, rest);
}

}  // namespace blocksparse::cpu
