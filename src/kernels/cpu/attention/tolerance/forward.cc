#include "kernels/cpu/attention/tolerance/forward.h"

#include "kernels/cpu/attention/decode/forward.h"
#include "kernels/cpu/attention/tolerance/left_out.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {
namespace {

// Up to here the screen's sums of products fit 32 bits, and its proof holds.
constexpr int kMostScreenedColumns = 4096;

int64_t most_runs(const Attention& op) {
  return int64_t{most_key_blocks(op)} * op.block_size() / run_length(op);
}

}  // namespace

bool may_screen(const Attention& op) {
  return op.tolerance() > 0 && op.k.size <= kMostScreenedColumns &&
         int64_t{widest_row(op)} * op.block_size() >= kLeastScreenedKeys;
}

ScreenedForward::ScreenedForward(const Attention& op, const InstructionSet& set,
                                 const TileForward& exact, Executor& executor)
    : op_(op),
      lanes_(set.kernels->lanes),
      screen_(op, set, most_runs(op), executor),
      kept_(op, *set.kernels, executor),
      biases_(op, *set.kernels, executor),
      state_(exact.state(executor)),
      pending_(executor.scratch<Pending>(most_runs(op))) {}

template <class Visit>
void ScreenedForward::for_each_run_of(RowWalk& walk, Visit visit) {
  while (walk.advance()) for_each_run(walk, biases_.look_up(walk), visit);
}

bool ScreenedForward::run(const QueryTile& tile, const TileForward& exact) {
  // Rounding all keys would take a chunk longer than exact attention does.
  if (int64_t{tile.entries.count} * op_.block_size() < kLeastScreenedKeys ||
      tile.sequence.queries.count <= kMostChunkQueries) {
    return false;
  }
  state_.sums.make_room(tile.lane_count);
  kept_.begin(tile, state_.sums.tile());
  const int64_t done = screen(tile);

  const uint64_t* dropping = screen_.choose();
  int64_t dropped = 0, left = 0;
  for (int64_t n = 0; n < runs_; ++n) {
    dropped += __builtin_popcountll(dropping[n]);
    left += __builtin_popcountll(pending_[n].lanes &= ~dropping[n]);
  }
  if (dropped == 0 && left * kKeptRunCost > left + done) return false;
  keys_left_out.fetch_add(dropped * run_length(op_), std::memory_order_relaxed);

  RowWalk walk(tile, lanes_, kMaxBlocks);
  attend(walk);
  for_each_bit(tile.filled, [&](int lane) {
    const SoftmaxState<> softmax = kept_.softmax(lane);
    state_.top[lane] = softmax.top, state_.sum[lane] = softmax.sum;
  });
  exact.finish(walk, state_);
  return true;
}

// A query attends at once to what it will keep anyway, and so knows that weight exactly: to a run
// that it sees in part, which the keys that it does not see must not sway; to a run that the screen
// cannot judge; and to its first run, which in most language models holds much of the weight. A run
// that a bias hides from it is not its first.
int64_t ScreenedForward::screen(const QueryTile& tile) {
  screen_.begin(tile);
  runs_ = 0;
  uint64_t started = 0;
  int64_t done = 0;
  RowWalk walk(tile, lanes_, kMaxBlocks);
  for_each_run_of(walk, [&](const SeenRun& run) {
    const uint64_t judged = screen_.judge(tile.sequence, run, run.whole & started);
    pending_[runs_++] = {run.start, judged};
    if (const uint64_t lanes = run.some & ~judged) {
      kept_.add(tile.sequence, run, lanes, run.start);
      done += __builtin_popcountll(lanes);
    }
    for_each_bit(run.some & ~started, [&](int lane) {
      started |= uint64_t{!run.place.biases || kept_.softmax(lane).top > kMaskedScore} << lane;
    });
  });
  for_each_bit(tile.filled, [&](int lane) { screen_.add_known_weight(lane, kept_.softmax(lane)); });
  return done;
}

void ScreenedForward::attend(RowWalk& walk) {
  const Pending *own = pending_, *end = pending_ + runs_;
  for_each_run_of(walk, [&](const SeenRun& run) {
    const uint64_t lanes = own++->lanes;
    if (lanes == 0) return;
    const Pending* next = std::find_if(own, end, [](const Pending& x) { return x.lanes != 0; });
    kept_.add(walk.tile().sequence, run, lanes, next == end ? run.start : next->start);
  });
}

}  // namespace blocksparse::cpu
