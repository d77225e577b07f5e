// A heap's branches cannot be predicted. So this bisects for a threshold that only the best scores
// pass, which also leaves their ids in order. The heap is used only if there is no such threshold,
// as in a tie.
//
// Most of a long row is left out first. Its scores are dealt into groups, and a threshold that n of
// the groups' maxima pass is passed by the best n scores, and by few others.
#include "kernels/cpu/selection/ranking.h"
#include "kernels/cpu/tuning.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace blocksparse::cpu {
namespace {

uint32_t id_of_bin_0(const Candidates& candidates) {
  return Candidates::id_of(candidates.merit(0, 0));
}

}  // namespace

Ranking::Ranking(int wanted, int most, const Microkernels& kernels, Executor& executor)
    : kernels_(kernels.choosing),
      wanted_(wanted),
      numbers_(executor.scratch<uint32_t>(most + kScoreMargin)),
      passing_(executor.scratch<uint32_t>(most + kScoreMargin)),
      scores_(executor.scratch<float>(most + kScoreMargin)),
      heap_(executor.scratch<uint64_t>(std::min(wanted, most))) {}

void Ranking::choose(const Candidates& candidates, const Offer& offer, uint32_t* ids) {
  if (offer.count > wanted_) {
    Shortlist list = shortlist(candidates, offer, 0);
    return finish(candidates, offer, list, ids);
  }
  const uint32_t first_id = id_of_bin_0(candidates);
  for (int n = 0; n < offer.count; ++n) ids[n] = first_id + offer.bins[n];
  std::fill(ids + offer.count, ids + wanted_, kSpare);
}

Ranking::Shortlist Ranking::shortlist(const Candidates& candidates, const Offer& offer,
                                      float slack) {
  // The blocks that come first lie at the two ends.
  constexpr float kPassesAlways = std::numeric_limits<float>::quiet_NaN();
  if (candidates.comes_first(offer.bins[0])) offer.scores[0] = kPassesAlways;
  for (int n = offer.count - 1; candidates.comes_first(offer.bins[n]); --n)
    offer.scores[n] = kPassesAlways;

  const int64_t groups = round_up(kGroupsPerWanted * wanted_, kScoreMargin);
  if (offer.count < groups * kLeastGroupScores) {
    std::iota(numbers_, numbers_ + offer.count, 0);
    return {numbers_, offer.scores, offer.count};
  }
  kernels_.group_maxima(offer.scores, offer.count, groups, scores_);
  const Cut rough = kernels_.cut(scores_, groups, wanted_, wanted_ + wanted_ / 4 + 2);
  const int count =
      kernels_.list_passing(offer.scores, offer.count, rough.threshold - slack, numbers_);
  for (int n = 0; n < count; ++n) scores_[n] = offer.scores[numbers_[n]];
  return {numbers_, scores_, count};
}

Cut Ranking::cut(const Shortlist& list) const {
  if (list.count == wanted_) return {-kInfinity, wanted_};
  return kernels_.cut(list.scores, list.count, wanted_, wanted_);
}

void Ranking::shorten(Shortlist& list, float threshold) {
  list.count = kernels_.list_passing(list.scores, list.count, threshold, passing_);
  for (int n = 0; n < list.count; ++n) {
    list.numbers[n] = list.numbers[passing_[n]];
    list.scores[n] = list.scores[passing_[n]];
  }
}

void Ranking::finish(const Candidates& candidates, const Offer& offer, Shortlist& list,
                     uint32_t* ids) {
  if (list.count > wanted_) shorten(list, cut(list).threshold);
  if (list.count == wanted_) {
    const uint32_t first_id = id_of_bin_0(candidates);
    for (int n = 0; n < list.count; ++n) ids[n] = first_id + offer.bins[list.numbers[n]];
    return;
  }
  BestBlocks best(heap_, 1, wanted_);
  for (int n = 0; n < list.count; ++n)
    best.offer(candidates.merit(offer.bins[list.numbers[n]], list.scores[n]));
  best.write(ids, wanted_);
}

}  // namespace blocksparse::cpu
