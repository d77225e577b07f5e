// Chooses blocks: after the means of the keys, a task scores and ranks a few rows of one head.
#include "kernels/cpu/attention.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/sequence_checks.h"
#include "kernels/cpu/top_blocks_means.h"
#include "kernels/cpu/top_blocks_ranking.h"

namespace blocksparse::cpu {
namespace {

constexpr int kRowsPerTask = 32;
constexpr int kRowsPerProduct = 8;  // or a multiple

class Worker {
 public:
  Worker(const TopBlocks& top, const KeyMeans& means, const Microkernels& kernels,
         Executor& executor)
      : top_(top),
        wanted_(top.op.selection),
        means_(means),
        load_(kernels.floats.load_along),
        mean_(top.op.q.size, kernels, executor),
        ranking_(top, executor) {
    const int64_t rows = std::min<int64_t>(kRowsPerTask, round_up(wanted_.rows, kRowsPerProduct));
    const auto tile = [&](int64_t columns) {
      const int64_t stride = round_up(columns, kernels.lanes);
      return Tile{executor.scratch<float>(rows * stride), stride};
    };
    queries_ = tile(top.op.q.size);
    scores_ = tile(means.room() + Ranking::kMargin);
    std::fill_n(queries_.data, rows * queries_.stride, 0.f);
  }

  static int64_t tasks_per_head(const Selection& wanted) {
    return ceil_div(wanted.rows, kRowsPerTask);
  }

  void operator()(int64_t task) {
    const int64_t parts = tasks_per_head(wanted_), head = task / parts % wanted_.heads;
    const Sequence sequence(top_.op, task / parts / wanted_.heads, head * wanted_.sharers);
    const int first = task % parts * kRowsPerTask;
    const int rows = std::min<int64_t>(kRowsPerTask, wanted_.rows - first);

    // Only the first rows can lack queries, and a later row has no fewer candidates.
    const int most = places_of(sequence, Candidates(sequence, first + rows - 1));
    if (most > wanted_.count) {
      average_queries(sequence, first, rows);
      means_.score(sequence, queries_, round_up(rows, kRowsPerProduct), most, scores_);
    }
    for (int n = 0; n < rows; ++n) {
      const Candidates candidates(sequence, first + n);
      ranking_.choose(candidates, means_.blocks(sequence.sample), scores_.data + n * scores_.stride,
                      places_of(sequence, candidates),
                      top_.ids + wanted_.index(sequence.sample, first + n, head));
    }
  }

 private:
  int places_of(const Sequence& sequence, const Candidates& candidates) const {
    if (candidates.first == candidates.end) return 0;
    return means_.places_before(sequence.sample, candidates.end);
  }

  // A row without queries keeps what it held, which no other row's scores depend on.
  void average_queries(const Sequence& sequence, int first, int rows) {
    const Dense& q = top_.op.q;
    if (wanted_.queries_per_row == 1 && wanted_.sharers == 1) {
      const Rows all = sequence.query_rows(q);
      return load_({all.at(first), all.stride(), rows, q.size}, queries_);
    }
    for (int n = 0; n < rows; ++n) {
      const Extent own = Candidates(sequence, first + n).queries;
      if (own.count == 0) continue;
      for (int64_t step = 0; step < wanted_.sharers; ++step)
        mean_.add(sequence.sharer(step).query_rows(q), own.row_of(own.first), own.count);
      mean_.take(queries_.data + n * queries_.stride, 1);
    }
  }

  const TopBlocks& top_;
  const Selection& wanted_;
  const KeyMeans& means_;
  Arithmetic::Load load_;
  RowMean mean_;
  Ranking ranking_;
  Tile queries_, scores_;
};

}  // namespace

void run(const TopBlocks& top, const InstructionSet& set, Executor& executor) {
  const Attention& op = top.op;
  for (int64_t sample = 0; sample < op.batch; ++sample) check_sides(op, sample);
  const KeyMeans means(top, *set.kernels, executor);
  const Selection& wanted = op.selection;
  const int64_t heads = op.batch * wanted.heads;
  const double vectors = top.key_blocks() + 16. * wanted.queries_per_row * wanted.sharers;
  parallel_for(executor, heads * Worker::tasks_per_head(wanted),
               vectors * op.q.size * wanted.rows * heads,
               [&] { return Worker(top, means, *set.kernels, executor); });
}

}  // namespace blocksparse::cpu
