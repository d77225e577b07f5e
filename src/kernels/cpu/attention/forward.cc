// The fused forward kernel: a task is a bundle of adjacent tiles of one head.
#include "kernels/cpu/attention/attention.h"

#include "kernels/cpu/attention/padding.h"
#include "kernels/cpu/attention/tiled/bundle.h"
#include "kernels/cpu/attention/tiled/forward.h"
#include "kernels/cpu/attention/tolerance/decode.h"
#include "kernels/cpu/attention/tolerance/forward.h"
#include "kernels/cpu/checks/sequences.h"
#include "kernels/cpu/runtime/parallel.h"

namespace blocksparse::cpu {
namespace {

// Numbered by sequence, then head.
class Tasks {
 public:
  Tasks(const Attention& op, const TilePlan& plan, int tiles_per_task) : heads_(op.q.heads) {
    for (int64_t sequence = 0; sequence < op.sequences; ++sequence)
      starts_.push_back(count() + heads_ * ceil_div(plan.tiles(sequence), tiles_per_task));
  }

  int64_t count() const { return starts_.back(); }

  // Its `sample` is the sequence.
  HeadTask numbered(int64_t number) const {
    const auto start = std::upper_bound(starts_.begin(), starts_.end(), number) - 1;
    const int64_t per_head = (start[1] - start[0]) / heads_, own = number - *start;
    return {start - starts_.begin(), own / per_head, own % per_head};
  }

 private:
  int64_t heads_;
  std::vector<int64_t> starts_{0};  // [sequences + 1]
};

// The tiles of one head of a sequence. They start at the end that has the longer rows, so that the
// threads finish together.
class HeadTiles {
 public:
  HeadTiles(const Attention& op, const TilePlan& plan, const HeadTask& task)
      : sequence(op, task.sample, task.head), count(plan.tiles(task.sample)), plan_(plan) {
    backwards_ = count > 2 && at(count - 2).entries.count > at(0).entries.count;
  }

  QueryTile at(int64_t step) const {
    return {sequence, plan_, backwards_ ? count - 1 - step : step};
  }

  const Sequence sequence;
  const int64_t count;

 private:
  const TilePlan& plan_;
  bool backwards_ = false;
};

class Worker {
 public:
  Worker(const Attention& op, const TilePlan& plan, const Tasks& tasks, int tiles_per_task,
         bool screens, const InstructionSet& set, Executor& executor)
      : op_(op),
        plan_(plan),
        tasks_(tasks),
        forward_(op, *set.kernels, executor),
        bundle_(forward_, tiles_per_task, executor) {
    if (screens) screened_.emplace(op, set, forward_, executor);
  }

  void operator()(int64_t number) {
    const HeadTask task = tasks_.numbered(number);
    if (const int64_t first = number - task.part; std::exchange(first_task_, first) != first) {
      own_.emplace(op_, plan_, task);
      next_.reset();
      const int64_t later = first + ceil_div(own_->count, bundle_.capacity());
      if (later < tasks_.count()) next_.emplace(op_, plan_, tasks_.numbered(later));
    }
    if (decodes_kept(op_, own_->sequence)) return;
    if (screened_ && screened_->run(own_->at(task.part), forward_)) return;
    const int64_t tiles = own_->count;
    bundle_.run(
        forward_, task.part * bundle_.capacity(), tiles, tiles + (next_ ? next_->count : 0),
        [&](int64_t step) { return step < tiles ? own_->at(step) : next_->at(step - tiles); });
  }

 private:
  const Attention& op_;
  const TilePlan& plan_;
  const Tasks& tasks_;
  TileForward forward_;
  Bundle<TileForward> bundle_;
  std::optional<ScreenedForward> screened_;  // a bundle then has one tile
  // The head that it last worked on, and the one that it will most likely turn to.
  int64_t first_task_ = -1;
  std::optional<HeadTiles> own_, next_;
};

}  // namespace

void run(const Attention& op, const InstructionSet& set, Executor& executor) {
  const double blocks = check_sequences(op);
  // Even one query costs as much as its keys take to load.
  const int queries = clamp(op.q.axis.length, 16, std::max(16, op.block_size()));
  const double work = blocks * op.block_size() * queries * (op.k.size + op.v.size);
  const TilePlan plan(op);
  const bool screens = may_screen(op);
  const int tiles_per_task =
      screens ? 1
              : clamp(plan.tiles() * op.q.heads / (kForwardTasksPerThread * executor.threads()), 1,
                      bundle_size(op, plan, blocks, TileForward::footprint(op)));
  const Tasks tasks(op, plan, tiles_per_task);
  write_padding(op);
  parallel_for(executor, tasks.count(), work,
               [&] { return Worker(op, plan, tasks, tiles_per_task, screens, set, executor); });
}

}  // namespace blocksparse::cpu
