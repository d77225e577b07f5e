// Chooses blocks: after the means of the keys, a task scores and ranks a few rows of one head.
#include <optional>

#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/checks/sequences.h"
#include "kernels/cpu/runtime/prefetch.h"
#include "kernels/cpu/selection/documents.h"
#include "kernels/cpu/selection/early_scores.h"
#include "kernels/cpu/selection/estimates.h"
#include "kernels/cpu/selection/rows.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {
namespace {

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
        documents_(top, places, kernels, executor),
        ranking_(wanted_.count, places.most_candidates(), kernels, executor) {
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
    int done = 0;
    if (keys_.scores) {
      queries_ = keys_.scores->queries(sequence, first_row);
      scores_ = keys_.scores->scores(sequence, first_row);
    } else if (const PlaceRange all = places_to_score(sequence, first_row, rows); all.count() > 0) {
      query_means_.average(sequence, first_row, rows, queries_);
      if (estimator_ && RoundedMeans::pay_for(top_.op, all.count()) &&
          estimator_->estimate(key_head, queries_, rows, all, scores_)) {
        while (done < rows && rank(sequence, first_row, done, true)) ++done;
      }
      if (done < rows) keys_.means->score(key_head, queries_, rows, all, scores_);
    }
    for (; done < rows; ++done) rank(sequence, first_row, done, false);
  }

  // They cover the places of each row that has more candidates than it wants.
  PlaceRange places_to_score(const Sequence& sequence, int first_row, int rows) {
    PlaceRange all{};
    // Only the first rows can lack queries. Without segments, the last has all the others' places.
    for (int n = sequence.has_segments() ? 0 : rows - 1; n < rows; ++n) {
      const PlaceRange own = places_of(sequence, candidates_of(sequence, first_row + n));
      if (own.count() <= wanted_.count) continue;
      if (all.count() == 0) all = own;
      all = {std::min(all.first, own.first), std::max(all.end, own.end)};
    }
    return all;
  }

  // Writes the ids for row n of `scores_`, unless those are estimates that leave too much in doubt.
  bool rank(const Sequence& sequence, int first_row, int n, bool is_estimated) {
    Candidates candidates = candidates_of(sequence, first_row + n);
    const PlaceRange own = places_of(sequence, candidates);
    Offer offer{places_.bins(sequence.sample) + own.first, nullptr, own.count()};
    const float* query = nullptr;
    if (offer.count > wanted_.count) {
      query = queries_.data + n * queries_.stride;
      offer.scores = scores_.data + n * scores_.stride + own.first;
    }
    if (top_.has_documents && offer.count > 0)
      documents_.keep_seen(sequence, query, own.first, candidates, offer);
    uint32_t* ids =
        top_.ids + wanted_.index(sequence.sample, first_row + n, sequence.head / wanted_.sharers);
    const int64_t id_bytes = wanted_.count * sizeof *ids;
    prefetch_row<Cache::kL1>(ids, kRowsAhead * wanted_.heads * id_bytes, id_bytes);
    if (is_estimated && offer.count > wanted_.count) {
      return estimator_->choose(key_head_of(sequence), query, own.first, candidates, offer,
                                ranking_, ids);
    }
    ranking_.choose(candidates, offer, ids);
    return true;
  }

  Candidates candidates_of(const Sequence& sequence, int row) const {
    return {sequence, row, top_.first_bin(sequence)};
  }
  PlaceRange places_of(const Sequence& sequence, const Candidates& candidates) {
    if (candidates.first == candidates.end) return {};
    return documents_.trim(sequence, candidates.queries.first,
                           {places_.before(sequence.sample, candidates.first),
                            places_.before(sequence.sample, candidates.end)});
  }

  const TopBlocks& top_;
  const Selection& wanted_;
  const KeyPlaces& places_;
  const KeySummary& keys_;
  QueryMeans query_means_;
  Documents documents_;
  Ranking ranking_;
  std::optional<Estimator> estimator_;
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
