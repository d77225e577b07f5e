// The fused forward pass: an online softmax along the keys of each tile of queries.
#include "kernels/cpu/attention.h"

#include <cmath>

#include "kernels/cpu/padding.h"
#include "kernels/cpu/panel_products.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/query_operand.h"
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
        keys_(op, op.k, Form::kAlong, arithmetic_, kernels.lanes, executor),
        values_(op, op.v, Form::kAcross, arithmetic_, kernels.lanes, executor),
        queries_(op, op.q, Form::kTransposed, arithmetic_, kernels.lanes, executor),
        sums_(op, op.out, Form::kAlong, kernels.floats, kernels.lanes, executor),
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
    if (task.part + 1 < tiles) look_ahead(tile, tile_at(backwards ? part - 1 : part + 1));
    attend(tile);
  }

 private:
  void look_ahead(const QueryTile& tile, const QueryTile& next) {
    Lookahead& lookahead = products_.lookahead();
    lookahead.count = 0;
    expect(lookahead, next, op_.q);
    expect(lookahead, tile, op_.out);
    next.for_each_block([&](uint32_t block) {
      keys_.announce(next.sequence, block, lookahead);
      values_.announce(next.sequence, block, lookahead);
    });
  }

  void attend(const QueryTile& tile) {
    float top[kGroupPositions], sum[kGroupPositions] = {}, rescale[kGroupPositions];
    std::fill_n(top, kGroupPositions, -kInfinity);
    const Tile queries = queries_.load(tile), sums = sums_.room(tile);
    RowWalk walk(tile, kernels_.lanes, std::min(keys_.slots(), values_.slots()));
    while (walk.advance()) {
      products_.dots(walk, keys_, queries, panel_);
      kernels_.weigh(walk.panel(), panel_, {top, sum, rescale});
      products_.sum_over_keys(walk, panel_, values_, sums, rescale);
    }
    tile.for_each_query([&](int slot, int64_t index) {
      rescale[slot] = sum[slot] == 0 ? 0 : 1 / sum[slot];
      op_.lse[index] = (top[slot] + std::log2(sum[slot])) * kLn2;
    });
    store_slots(kernels_, sums, tile, op_.out, rescale);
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
