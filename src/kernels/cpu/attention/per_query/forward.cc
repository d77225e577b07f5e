// The forward kernel: a task is a chunk. A query meets its blocks in ascending order, whatever the
// chunks are, so the threads change no bit.
#include "kernels/cpu/attention/per_query/forward.h"

#include <numeric>

#include "kernels/common/attention/softmax_state.h"
#include "kernels/cpu/attention/padding.h"
#include "kernels/cpu/attention/per_query/products.h"
#include "kernels/cpu/checks/sequences.h"
#include "kernels/cpu/runtime/parallel.h"

namespace blocksparse::cpu {
namespace {

class Worker {
 public:
  Worker(const Attention& op, const ChunkPlan& plan, const Microkernels& kernels,
         Executor& executor)
      : op_(op),
        plan_(plan),
        kernels_(kernels),
        arithmetic_(kernels.arithmetic_for(op.q.elements.dtype)),
        q_(0, op.q, arithmetic_, kernels.lanes),
        sums_(q_.end(), op.out, kernels.floats, kernels.lanes),
        walk_(op, plan, sums_.end(), kernels, executor),
        products_(q_.words, arithmetic_, kernels, executor),
        keys_(op.k, Form::kAlong, arithmetic_, kernels.lanes, executor),
        values_(op.v, Form::kAcross, arithmetic_, kernels.lanes, executor),
        panel_(executor.scratch<float>(op.block_size() * kGroupPositions)),
        factors_(executor.scratch<float>(plan.most_queries())),
        softmaxes_(executor.scratch<SoftmaxState<>>(plan.most_members() + 1)) {}

  void operator()(int64_t task) {
    const Chunk chunk = plan_.chunk(task / plan_.per_key_head(), task % plan_.per_key_head());
    if (chunk.members() == 0) return;
    begin(chunk);
    walk_.run(
        [&](const Choosers::List& list) {
          keys_.load(walk_, list);
          values_.load(walk_, list);
        },
        [&] { add_panel(); });
    for (int head = 0; head < chunk.heads; ++head) finish(chunk, head);
  }

 private:
  void begin(const Chunk& chunk) {
    walk_.begin(chunk);
    for (int head = 0; head < chunk.heads; ++head)
      arithmetic_.load_along(chunk.patch(op_.q, head), q_.of_head(walk_.records(), chunk, head));
    sums_.clear(walk_.records(), chunk.members());
    std::fill_n(softmaxes_, walk_.spare() + 1, SoftmaxState<>{});
  }

  void add_panel() {
    const int width = walk_.panel().width;
    const uint32_t* members = walk_.members();
    float top[kGroupPositions], sum[kGroupPositions], rescale[kGroupPositions];
    for (int lane = 0; lane < width; ++lane) {
      const SoftmaxState<> own = softmaxes_[members[lane]];
      top[lane] = own.top, sum[lane] = own.sum;
    }
    products_.dots(walk_, keys_.tile(), q_, panel_);
    arithmetic_.weigh(walk_.panel(), panel_, walk_.biases(), {top, sum, rescale});
    for (int lane = 0; lane < width; ++lane) softmaxes_[members[lane]] = {top[lane], sum[lane]};
    products_.sum_over_keys(walk_, panel_, values_.tile(), sums_, rescale);
  }

  void finish(const Chunk& chunk, int head) {
    chunk.for_each_query(head, [&](int query, int member, int64_t index) {
      factors_[query] = softmaxes_[member].normalizer();
      op_.lse[index] = softmaxes_[member].lse();
    });
    kernels_.store(sums_.of_head(walk_.records(), chunk, head), chunk.patch(op_.out, head),
                   factors_);
  }

  const Attention& op_;
  const ChunkPlan& plan_;
  const Microkernels& kernels_;
  const Arithmetic& arithmetic_;
  Field q_, sums_;
  ChunkWalk walk_;
  GatheredProducts products_;
  BlockOperand keys_, values_;
  float *panel_, *factors_;
  SoftmaxState<>* softmaxes_;  // for each member
};

}  // namespace

void run_per_query(const Attention& op, const InstructionSet& set, Executor& executor) {
  check_places(op);
  const int64_t key_heads = op.sequences * op.k.heads;
  const int threads = executor.threads();
  const ChunkPlan plan(op, threads / std::gcd(key_heads, threads));
  write_padding(op);
  parallel_for(executor, key_heads * plan.per_key_head(), plan.work(),
               [&] { return Worker(op, plan, *set.kernels, executor); });
}

}  // namespace blocksparse::cpu
