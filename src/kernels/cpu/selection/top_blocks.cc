// Chooses blocks: after the means of the keys, a task scores and ranks a few rows of one head.
#include <numeric>
#include <optional>

#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/checks/sequences.h"
#include "kernels/cpu/selection/early_scores.h"
#include "kernels/cpu/selection/estimates.h"
#include "kernels/cpu/selection/rows.h"

namespace blocksparse::cpu {
namespace {

// TUNING: Ranking a row takes about as long as this many multiply-adds, and this many more for each
// candidate. They only decide how many threads a small job gets.
constexpr double kWorkPerRankedRow = 8192, kWorkPerRankedScore = 8;

// What the one pass over the keys leaves. It is empty if every row takes all its candidates.
struct KeySummary {
  std::optional<EarlyScores> scores;
  std::optional<Panels> means;          // unless there are scores
  std::optional<RoundedMeans> rounded;  // beside the means, for long rows

  KeySummary(const TopBlocks& top, const KeyPlaces& places, const Microkernels& kernels,
             Executor& executor) {
    const Attention& op = top.op;
    if (places.most_candidates() <= op.selection.count) return;
    if (EarlyScores::serve(op)) {
      scores.emplace(top, places, kernels, executor);
      return;
    }
    means.emplace(op.batch * op.k.heads, places.most(), op.k.size, kernels.floats.multiply, kernels,
                  executor);
    if (RoundedMeans::serve(op, places, kernels)) rounded.emplace(op, places, kernels, executor);
    average_keys(op.k, op.batch, places, kernels, executor, [&] {
      return [&](const SomeKeyMeans& some) {
        means->set(some.key_head, some.first_place, some.rows);
        if (rounded) rounded->keep(some);
      };
    });
    if (rounded) rounded->round(executor);
  }
};

class Worker {
 public:
  Worker(const TopBlocks& top, const KeyPlaces& places, const KeySummary& keys,
         const Microkernels& kernels, Executor& executor)
      : top_(top),
        wanted_(top.op.selection),
        places_(places),
        keys_(keys),
        query_means_(top, kernels, executor),
        mean_(top.op.k.size, kernels, executor),
        ranking_(wanted_.count, places.most_candidates(), kernels, executor),
        kept_bins_(executor.scratch<int>(top.op.k_segments ? places.most_candidates() : 0)),
        part_(executor.scratch<float>(round_up(top.op.k.size, kernels.lanes))) {
    if (!keys.means) return;
    const int64_t rows =
        std::min<int64_t>(kRankedRowsPerTask, round_up(wanted_.rows, kRowsPerProduct));
    const auto tile = [&](int64_t stride) {
      return Tile{executor.scratch<float>(rows * stride), stride};
    };
    queries_ = tile(round_up(top.op.q.size, kernels.lanes));
    scores_ = tile(round_up(places.most(), kernels.lanes) + kScoreMargin);
    std::fill_n(queries_.data, rows * queries_.stride, 0.f);
    if (keys.rounded) estimator_.emplace(top.op, *keys.rounded, kernels, executor);
  }

  static int64_t tasks_per_head(const Selection& wanted) {
    return ceil_div(wanted.rows, kRankedRowsPerTask);
  }

  void operator()(int64_t number) {
    const HeadTask task = HeadTask::numbered(number, wanted_.heads, tasks_per_head(wanted_));
    const int end = std::min<int64_t>((task.part + 1) * kRankedRowsPerTask, wanted_.rows);
    int row = for_each_sequence_in(
        top_.op, task.sample, task.head, task.part * kRankedRowsPerTask, end,
        [&](const Sequence& sequence, int first, int rows) { choose(sequence, first, rows); });
    for (; row < end; ++row)
      std::fill_n(top_.ids + wanted_.index(task.sample, row, task.head), wanted_.count, kSpare);
  }

 private:
  void choose(const Sequence& sequence, int first_row, int rows) {
    const int64_t key_head = key_head_of(sequence);
    const int first = first_place(sequence);
    // Only the first rows can lack queries, and a later row has no fewer candidates.
    const int most = count_of(sequence, candidates_of(sequence, first_row + rows - 1));
    int done = 0;
    if (keys_.scores) {
      queries_ = keys_.scores->queries(sequence, first_row);
      scores_ = keys_.scores->scores(sequence, first_row);
    } else if (most > wanted_.count) {
      query_means_.average(sequence, first_row, rows, queries_);
      if (estimator_ && RoundedMeans::pay_for(top_.op, most) &&
          estimator_->estimate(key_head, queries_, rows, first, first + most, scores_)) {
        while (done < rows && rank(sequence, first_row, done, true)) ++done;
      }
      if (done < rows) keys_.means->score(key_head, queries_, rows, first, first + most, scores_);
    }
    for (; done < rows; ++done) rank(sequence, first_row, done, false);
  }

  // Writes the ids for row n of `scores_`, unless those are estimates that leave too much in doubt.
  bool rank(const Sequence& sequence, int first_row, int n, bool is_estimated) {
    const int first = first_place(sequence);
    Candidates candidates = candidates_of(sequence, first_row + n);
    Offer offer{places_.bins(sequence.sample) + first, nullptr, count_of(sequence, candidates)};
    const float* query = nullptr;
    if (offer.count > wanted_.count) {
      query = queries_.data + n * queries_.stride;
      offer.scores = scores_.data + n * scores_.stride + first;
    }
    if (top_.has_documents && offer.count > 0) keep_document(sequence, query, candidates, offer);
    uint32_t* ids =
        top_.ids + wanted_.index(sequence.sample, first_row + n, sequence.head / wanted_.sharers);
    if (is_estimated && offer.count > wanted_.count) {
      return estimator_->choose(key_head_of(sequence), query, first, candidates, offer, ranking_,
                                ids);
    }
    ranking_.choose(candidates, offer, ids);
    return true;
  }

  int first_place(const Sequence& sequence) const {
    return places_.before(sequence.sample, top_.first_bin(sequence));
  }
  Candidates candidates_of(const Sequence& sequence, int row) const {
    return {sequence, row, top_.first_bin(sequence)};
  }
  int count_of(const Sequence& sequence, const Candidates& candidates) const {
    if (candidates.first == candidates.end) return 0;
    return places_.before(sequence.sample, candidates.end) - first_place(sequence);
  }

  // Leaves the blocks in which the query sees a key, and judges them by those keys alone.
  void keep_document(const Sequence& sequence, const float* query, Candidates& candidates,
                     Offer& offer) {
    const Document document(sequence, candidates.queries.first);
    const int first_bin = top_.first_bin(sequence), first = first_place(sequence);
    const auto share = [&](int n) {
      return document.share(offer.bins[n] - first_bin,
                            places_.segments(sequence.sample, first + n));
    };
    if (!sequence.has_segments()) {  // then only its own block can have keys that it does not see
      candidates.start_at(offer.bins[0]);
      offer.count -= share(offer.count - 1) == Share::kNone;
      return;
    }
    int kept = 0;
    for (int n = 0; n < offer.count; ++n) {
      const Share seen = share(n);
      if (seen == Share::kNone) continue;
      const int bin = kept_bins_[kept] = offer.bins[n], block = bin - first_bin;
      if (kept == 0) candidates.start_at(bin);
      if (offer.scores && !candidates.comes_first(bin)) {
        offer.scores[kept] = seen == Share::kAll
                                 ? offer.scores[n]
                                 : score_part(sequence, query, block, document.keys(block));
      }
      ++kept;
    }
    offer = {kept_bins_, offer.scores, kept};
  }

  float score_part(const Sequence& sequence, const float* query, int block, uint64_t keys) {
    const Attention& op = top_.op;
    mean_.add_keys(sequence.key_rows(op.k), {keys, sequence.keys.row_of(block * op.block_size())});
    mean_.take(part_);
    return std::inner_product(query, query + op.k.size, part_, 0.f);
  }

  const TopBlocks& top_;
  const Selection& wanted_;
  const KeyPlaces& places_;
  const KeySummary& keys_;
  QueryMeans query_means_;
  RowMean mean_;
  Ranking ranking_;
  std::optional<Estimator> estimator_;
  int* kept_bins_;
  float* part_;  // the mean of some keys of a block
  Tile queries_{}, scores_{};
};

}  // namespace

void run(const TopBlocks& top, const InstructionSet& set, Executor& executor) {
  const Attention& op = top.op;
  check_places(op);
  const KeyPlaces places(top, executor);
  const KeySummary keys(top, places, *set.kernels, executor);
  const Selection& wanted = op.selection;
  const int64_t heads = op.batch * wanted.heads;
  double row_work = kWorkPerRankedRow + kWorkPerRankedScore * places.most_candidates();
  if (keys.means) {
    row_work += op.q.size * (places.most_candidates() +
                             kWorkPerAveragedElement * wanted.queries_per_row * wanted.sharers);
  }
  parallel_for(executor, heads * Worker::tasks_per_head(wanted), row_work * wanted.rows * heads,
               [&] { return Worker(top, places, keys, *set.kernels, executor); });
}

}  // namespace blocksparse::cpu
