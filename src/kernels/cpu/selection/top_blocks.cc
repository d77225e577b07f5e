// Chooses blocks: after the means of the keys, a task scores and ranks a few rows of one head.
#include <numeric>

#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/checks/sequences.h"
#include "kernels/cpu/runtime/parallel.h"
#include "kernels/cpu/selection/means.h"
#include "kernels/cpu/selection/ranking.h"

namespace blocksparse::cpu {
namespace {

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
        ranking_(top, executor),
        kept_bins_(executor.scratch<int>(top.op.k_segments ? top.bins() : 0)),
        part_(executor.scratch<float>(top.op.k.size)) {
    const int64_t rows =
        std::min<int64_t>(kRankedRowsPerTask, round_up(wanted_.rows, kRowsPerProduct));
    const auto tile = [&](int64_t columns) {
      const int64_t stride = round_up(columns, kernels.lanes);
      return Tile{executor.scratch<float>(rows * stride), stride};
    };
    queries_ = tile(top.op.q.size);
    scores_ = tile(means.room() + Ranking::kMargin);
    std::fill_n(queries_.data, rows * queries_.stride, 0.f);
  }

  static int64_t tasks_per_head(const Selection& wanted) {
    return ceil_div(wanted.rows, kRankedRowsPerTask);
  }

  void operator()(int64_t number) {
    const HeadTask task = HeadTask::numbered(number, wanted_.heads, tasks_per_head(wanted_));
    const int end = std::min<int64_t>((task.part + 1) * kRankedRowsPerTask, wanted_.rows);
    for (int row = task.part * kRankedRowsPerTask; row < end;) {
      const int64_t index = sequence_of_query(top_.op, task.sample, row);
      if (index == top_.op.sequences) {
        std::fill_n(top_.ids + wanted_.index(task.sample, row++, task.head), wanted_.count, kSpare);
        continue;
      }
      const Sequence sequence(top_.op, index, task.head * wanted_.sharers);
      const int own_end = top_.op.is_packed() ? std::min(end, sequence.queries.end()) : end;
      choose(sequence, row, own_end - row);
      row = own_end;
    }
  }

 private:
  // Ascending bins, and their scores.
  struct Offer {
    const int* bins;
    float* scores;
    int count;
  };

  void choose(const Sequence& sequence, int first_row, int rows) {
    const int first_bin = top_.first_bin(sequence);
    const int first = means_.places_before(sequence.sample, first_bin);
    const auto places_of = [&](const Candidates& candidates) {
      if (candidates.first == candidates.end) return 0;
      return means_.places_before(sequence.sample, candidates.end) - first;
    };
    // Only the first rows can lack queries, and a later row has no fewer candidates.
    const int most = places_of(Candidates(sequence, first_row + rows - 1, first_bin));
    if (most > wanted_.count) {
      average_queries(sequence, first_row, rows);
      means_.score(sequence, queries_, round_up(rows, kRowsPerProduct), first, first + most,
                   scores_);
    }
    for (int n = 0; n < rows; ++n) {
      Candidates candidates(sequence, first_row + n, first_bin);
      Offer offer{means_.bins(sequence.sample) + first, scores_.data + n * scores_.stride + first,
                  places_of(candidates)};
      if (top_.has_documents && offer.count > 0)
        keep_document(sequence, first, queries_.data + n * queries_.stride, candidates, offer);
      ranking_.choose(candidates, offer.bins, offer.scores, offer.count,
                      top_.ids + wanted_.index(sequence.sample, first_row + n,
                                               sequence.head / wanted_.sharers));
    }
  }

  // Leaves the blocks in which the query sees a key, and judges them by those keys alone.
  void keep_document(const Sequence& sequence, int first_place, const float* query,
                     Candidates& candidates, Offer& offer) {
    const Document document(sequence, candidates.queries.first);
    const int first_bin = top_.first_bin(sequence);
    const auto share = [&](int n) {
      return document.share(offer.bins[n] - first_bin,
                            means_.segments(sequence.sample, first_place + n));
    };
    if (!sequence.has_segments()) {  // then only its own block can have keys that it does not see
      candidates.start_at(offer.bins[0]);
      offer.count -= share(offer.count - 1) == Share::kNone;
      return;
    }
    const bool has_scores = offer.count > wanted_.count;
    int kept = 0;
    for (int n = 0; n < offer.count; ++n) {
      const Share seen = share(n);
      if (seen == Share::kNone) continue;
      const int bin = kept_bins_[kept] = offer.bins[n], block = bin - first_bin;
      if (kept == 0) candidates.start_at(bin);
      if (has_scores && !candidates.comes_first(bin)) {
        offer.scores[kept] = seen == Share::kAll
                                 ? offer.scores[n]
                                 : score_part(sequence, query, block, document.keys(block));
      }
      ++kept;
    }
    offer = {kept_bins_, offer.scores, kept};
  }

  float score_part(const Sequence& sequence, const float* query, int block, uint64_t keys) {
    mean_.add_keys(sequence, block, keys);
    mean_.take(part_, 1);
    return std::inner_product(query, query + top_.op.k.size, part_, 0.f);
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
  int* kept_bins_;
  float* part_;  // the mean of some keys of a block
  Tile queries_, scores_;
};

}  // namespace

void run(const TopBlocks& top, const InstructionSet& set, Executor& executor) {
  const Attention& op = top.op;
  check_places(op);
  const KeyMeans means(top, *set.kernels, executor);
  const Selection& wanted = op.selection;
  const int64_t heads = op.batch * wanted.heads;
  const double vectors =
      top.bins() + kWorkPerAveragedElement * wanted.queries_per_row * wanted.sharers;
  parallel_for(executor, heads * Worker::tasks_per_head(wanted),
               vectors * op.q.size * wanted.rows * heads,
               [&] { return Worker(top, means, *set.kernels, executor); });
}

}  // namespace blocksparse::cpu
