// A heap's branches cannot be predicted. So this bisects for a threshold that only the best scores
// exceed, which also leaves their ids in order. The heap is used only if there is no such
// threshold, as in a tie.
#include "kernels/cpu/selection/ranking.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <optional>

namespace blocksparse::cpu {
namespace {

// The vectors that every processor has.
using Floats = float __attribute__((vector_size(16)));
using Counts = int32_t __attribute__((vector_size(16)));
constexpr int kLanes = 4, kVectors = Ranking::kMargin / kLanes;

// Calls visit(n, vector) with n below kVectors, for chains that do not wait for each other.
template <class Visit>
BS_INLINE void for_each_vector(const float* scores, int count, Visit visit) {
  for (int first = 0; first < count; first += Ranking::kMargin) {
    _Pragma("GCC unroll 4") for (int n = 0; n < kVectors; ++n) {
      Floats x;
      std::memcpy(&x, scores + first + n * kLanes, sizeof x);
      visit(n, x);
    }
  }
}

struct Range {
  float low, high;
};

// Without any NaN.
Range range_of(const float* scores, int count) {
  Floats lows[kVectors], highs[kVectors];
  for (int n = 0; n < kVectors; ++n) lows[n] = kInfinity - Floats{}, highs[n] = -lows[n];
  for_each_vector(scores, count, [&](int n, Floats x) {
    lows[n] = lows[n] > x ? x : lows[n];
    highs[n] = highs[n] < x ? x : highs[n];
  });
  Floats low = lows[0], high = highs[0];
  _Pragma("GCC unroll 4") for (int n = 1; n < kVectors; ++n) {
    low = low < lows[n] ? low : lows[n];
    high = high > highs[n] ? high : highs[n];
  }
  return {std::min({low[0], low[1], low[2], low[3]}),
          std::max({high[0], high[1], high[2], high[3]})};
}

int count_up_to(float threshold, const float* scores, int count) {
  Counts sums[2] = {};
  for_each_vector(scores, count, [&](int n, Floats x) { sums[n % 2] -= x <= threshold; });
  const Counts sum = sums[0] + sums[1];
  return sum[0] + sum[1] + sum[2] + sum[3];
}

// A number that is at least as great as exactly `losers` scores. A NaN never loses.
std::optional<float> threshold_of(float* scores, int count, int losers) {
  constexpr int kMostHalvings = 24;
  std::fill_n(scores + count, Ranking::kMargin, std::numeric_limits<float>::quiet_NaN());
  const Range range = range_of(scores, count);
  float threshold = range.low / 2 + range.high / 2, step = range.high / 4 - range.low / 4;
  for (int halving = 0; halving < kMostHalvings && step > 0; ++halving, step /= 2) {
    const int surplus = count_up_to(threshold, scores, count) - losers;
    if (surplus == 0) return threshold;
    threshold -= __builtin_copysignf(step, surplus);
  }
  return std::nullopt;
}

}  // namespace

Ranking::Ranking(const TopBlocks& top, Executor& executor)
    : wanted_(top.op.selection.count),
      heap_(executor.scratch<uint64_t>(std::min(wanted_, top.bins()))) {}

void Ranking::choose(const Candidates& candidates, const int* blocks, float* scores, int count,
                     uint32_t* ids) {
  const uint32_t first_id = Candidates::id_of(candidates.merit(0, 0));
  const auto id_at = [=](int n) { return first_id + blocks[n]; };
  if (count <= wanted_) {
    for (int n = 0; n < count; ++n) ids[n] = id_at(n);
    std::fill(ids + count, ids + wanted_, kSpare);
    return;
  }

  // The blocks whose scores do not matter lie at the two ends.
  const auto comes_first = [&](int n) { return candidates.comes_first(blocks[n]); };
  int first = 0, end = count, open = wanted_;
  if (comes_first(0)) *ids++ = id_at(first++), --open;
  while (comes_first(end - 1)) ids[--open] = id_at(--end);
  if (open == 0) return;

  if (const auto threshold = threshold_of(scores + first, end - first, end - first - open)) {
    for (int64_t n = first, taken = 0; taken < open; ++n) {
      ids[taken] = id_at(n);
      taken += !(scores[n] <= *threshold);
    }
    return;
  }
  BestBlocks best(heap_, 1, open);
  for (int n = first; n < end; ++n) best.offer(candidates.merit(blocks[n], scores[n]));
  best.write(ids, open);
}

}  // namespace blocksparse::cpu
