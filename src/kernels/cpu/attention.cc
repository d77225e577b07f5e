// The fused forward pass: an online softmax along each row of blocks.
#include "kernels/cpu/attention.h"

#include <cmath>

#include "kernels/cpu/forward_products.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/sequence_checks.h"

namespace blocksparse::cpu {
namespace {

template <class Products>
class Worker {
 public:
  Worker(const Attention& op, const Microkernels& kernels, Executor& executor)
      : op_(op),
        kernels_(kernels),
        products_(op, kernels, executor),
        sums_(op.out, Form::kAlong, kernels.floats, kernels.lanes, executor),
        panel_(executor.scratch<float>(kPanelScores)) {}

  void operator()(int64_t index) {
    const int parts = op_.query_blocks();
    const auto task = HeadTask::numbered(index, op_.q.heads, parts);
    const auto tile_at = [&](int part) { return QueryTile(op_, task.sample, task.head, part); };
    // From the end that has the longer row, so that the threads finish together.
    const bool backwards = tile_at(std::max(0, parts - 2)).entries.count > tile_at(0).entries.count;
    const int part = backwards ? parts - 1 - task.part : task.part;
    const QueryTile tile = tile_at(part);
    if (tile.run.count == 0) return;
    if (task.part + 1 < parts) products_.look_ahead(tile, tile_at(backwards ? part - 1 : part + 1));
    attend(tile);
  }

 private:
  void attend(const QueryTile& tile) {
    float top[64], sum[64] = {}, rescale[64];
    std::fill_n(top, 64, -kInfinity);
    products_.begin(tile);
    RowWalk walk(op_, tile, kernels_.lanes, products_.reach());
    for (bool started = false; walk.advance(); started = true) {
      products_.dots(walk, tile, panel_);
      kernels_.weigh(walk.panel(), panel_, {top, sum, rescale});
      products_.sum_values(walk, tile, panel_, sums_.tile(), started, rescale);
    }
    for (int r = 0; r < tile.run.count; ++r) {
      rescale[r] = sum[r] == 0 ? 0 : 1 / sum[r];
      op_.lse[tile.sequence.lse_index(tile.row(r))] = (top[r] + std::log2(sum[r])) * kLn2;
    }
    kernels_.store(sums_.tile(), tile.patch(op_.out), rescale);
  }

  const Attention& op_;
  const Microkernels& kernels_;
  Products products_;
  QueryOperand sums_;
  float* panel_;
};

}  // namespace

void run(const Attention& op, const InstructionSet& set, Executor& executor) {
  // Even one query costs as much as its keys take to load.
  const double scores = check_sequences(op) * op.block_size() *
                        clamp(op.q.axis.length, 16, std::max(16, op.block_size()));
  const int64_t tasks = op.batch * op.q.heads * op.query_blocks();
  const double work = scores * (op.k.size + op.v.size);
  if (op.q.axis.length <= DirectProducts::kMostQueries) {
    parallel_for(executor, tasks, work,
                 [&] { return Worker<DirectProducts>(op, *set.kernels, executor); });
  } else {
    parallel_for(executor, tasks, work,
                 [&] { return Worker<TiledProducts>(op, *set.kernels, executor); });
  }
}

}  // namespace blocksparse::cpu
