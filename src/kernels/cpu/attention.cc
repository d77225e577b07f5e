// The fused forward pass: an online softmax along each row of blocks.
#include "kernels/cpu/attention.h"

#include <cmath>

#include "kernels/cpu/padding.h"
#include "kernels/cpu/panel_products.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/sequence_checks.h"

namespace blocksparse::cpu {
namespace {

class Worker {
 public:
  Worker(const Attention& op, const TilePlan& plan, const Microkernels& kernels, Executor& executor)
      : op_(op),
        plan_(plan),
        kernels_(kernels),
        arithmetic_(kernels.arithmetic_for(op.q.elements.dtype)),
        products_(arithmetic_, kernels.lanes, executor),
        keys_(key_tiles(op, op.k, Form::kAlong, arithmetic_, kernels.lanes, executor)),
        values_(key_tiles(op, op.v, Form::kAcross, arithmetic_, kernels.lanes, executor)),
        queries_(op.q, Form::kTransposed, arithmetic_, kernels.lanes, executor),
        sums_(op.out, Form::kAlong, kernels.floats, kernels.lanes, executor),
        panel_(executor.scratch<float>(kPanelScores)) {}

  void operator()(int64_t number) {
    const HeadTask task = plan_.task(number);
    const Sequence sequence(op_, task.sample, task.head);
    const int tiles = plan_.tiles(sequence.index);
    const auto tile_at = [&](int part) { return QueryTile(sequence, plan_, part); };
    // From the end that has the longer row, so that the threads finish together.
    const bool backwards = tile_at(std::max(0, tiles - 2)).cost() > tile_at(0).cost();
    const int part = backwards ? tiles - 1 - task.part : task.part;
    const QueryTile tile = tile_at(part);
    if (task.part + 1 < tiles) {
      const QueryTile next = tile_at(backwards ? part - 1 : part + 1);
      products_.look_ahead({next.patch(op_.q), tile.patch(op_.out)}, next, keys_, values_);
    }
    attend(tile);
  }

 private:
  void attend(const QueryTile& tile) {
    float top[64], sum[64] = {}, rescale[64];
    std::fill_n(top, 64, -kInfinity);
    queries_.load(tile);
    RowWalk walk(op_, tile, kernels_.lanes, std::min(keys_.slots(), values_.slots()));
    for (bool started = false; walk.advance(); started = true) {
      products_.dots(walk, tile, keys_, queries_.tile(), panel_);
      kernels_.weigh(walk.panel(), panel_, {top, sum, rescale});
      products_.sum_over_keys(walk, tile, panel_, values_, sums_.tile(), started, rescale);
    }
    for (int r = 0; r < tile.run.count; ++r) {
      rescale[r] = sum[r] == 0 ? 0 : 1 / sum[r];
      op_.lse[tile.sequence.lse_index(tile.row(r))] = (top[r] + std::log2(sum[r])) * kLn2;
    }
    kernels_.store(sums_.tile(), tile.patch(op_.out), rescale);
  }

  const Attention& op_;
  const TilePlan& plan_;
  const Microkernels& kernels_;
  const Arithmetic& arithmetic_;
  PanelProducts products_;
  KeyTiles keys_, values_;
  QueryOperand queries_, sums_;
  float* panel_;
};

}  // namespace

void run(const Attention& op, const InstructionSet& set, Executor& executor) {
  // Even one query costs as much as its keys take to load.
  const double scores = check_sequences(op) * op.block_size() *
                        clamp(op.q.axis.length, 16, std::max(16, op.block_size()));
  const TilePlan plan(op);
  write_padding(op);
  parallel_for(executor, plan.tasks(), scores * (op.k.size + op.v.size),
               [&] { return Worker(op, plan, *set.kernels, executor); });
}

}  // namespace blocksparse::cpu
