// A query q is scaled to the norm N = kDigitNorm, and the means m of a key head so that the longest
// has that norm. Scaling changes no order. Both are rounded to whole numbers:
//
//   q = p + f      m = r + e      where |f| and |e| are at most h = sqrt(d) / 2
//
// The estimate p·r is exact in 32 bits. By Cauchy-Schwarz it differs from q·m by at most
// |q| |e| + |f| |r|, which is h (2 N + h). The float32 score differs from q·m by at most
// d 2^-24 N². The code takes 1% more of the first for the rounding of norms and factors, and twice
// the second, with 8 more terms for the estimate's conversion and the thresholds' sums. Norms are
// within 2^±40, so nothing overflows, and what underflows is far below these bounds.
#include "kernels/cpu/selection/estimates.h"
#include "kernels/cpu/tuning.h"

#include <cmath>
#include <limits>

namespace blocksparse::cpu {
namespace {

constexpr float kDigitNorm = 32000;

// What takes a norm to kDigitNorm, from its square. 0 if that is out of range, or NaN.
float factor_for(float square) {
  return square > 0x1p-80f && square < 0x1p80f ? kDigitNorm / std::sqrt(square) : 0;
}

// How far an estimate may be from the float32 score, in the digits' scale.
float error_bound(int64_t size) {
  const float h = std::sqrt(size) / 2;
  return 1.01f * h * (2 * kDigitNorm + h) + (size + 8) * 0x1p-23f * kDigitNorm * kDigitNorm;
}

Patch patch_of(Tile tile, int64_t rows, int64_t columns) {
  return {{tile.data, DType::kFloat32}, tile.stride, rows, columns};
}

}  // namespace

bool RoundedMeans::pay_for(const Attention& op, int candidates) {
  return candidates > op.selection.count &&
         candidates * op.k.size >=
             kLeastEstimatedWork + kEstimatedWorkPerWanted * op.selection.count;
}

bool RoundedMeans::serve(const Attention& op, const KeyPlaces& places,
                         const Microkernels& kernels) {
  // Segments judge some blocks by a part of their keys.
  return kernels.choosing.multiply_digits && !op.k_segments &&
         op.selection.rows * op.selection.heads >= kLeastEstimatedRows * op.k.heads &&
         pay_for(op, places.most_candidates() / 2);
}

RoundedMeans::RoundedMeans(const Attention& op, const KeyPlaces& places,
                           const Microkernels& kernels, Executor& executor)
    : op_(op),
      places_(places),
      kernels_(kernels),
      key_heads_(op.batch * op.k.heads),
      stride_(round_up(op.k.size, kernels.lanes)),
      rows_(executor.scratch<float>(key_heads_ * places.most() * stride_)),
      squares_(executor.scratch<float>(key_heads_ * places.most())),
      factors_(executor.scratch<float>(key_heads_)),
      digits_(key_heads_, places.most(), ceil_div(op.k.size, 2), kernels.choosing.multiply_digits,
              kernels, executor) {}

void RoundedMeans::keep(const SomeKeyMeans& means) const {
  kernels_.floats.load_along(means.rows, rows(means.key_head, means.first_place));
  kernels_.row_dots(means.rows, means.rows,
                    squares_ + means.key_head * places_.most() + means.first_place);
}

void RoundedMeans::round(Executor& executor) const {
  const auto places_of = [&](int64_t key_head) { return places_.count(key_head / op_.k.heads); };
  for (int64_t key_head = 0; key_head < key_heads_; ++key_head) {
    const float* squares = squares_ + key_head * places_.most();
    float greatest = 0;
    for (int place = 0; place < places_of(key_head); ++place)
      greatest = std::isnan(squares[place]) ? kInfinity : std::max(greatest, squares[place]);
    factors_[key_head] = factor_for(greatest);
  }
  const int64_t parts = ceil_div(places_.most(), kPlacesPerTask);
  const double work = kWorkPerAveragedElement * key_heads_ * places_.most() * stride_;
  parallel_for(executor, key_heads_ * parts, work, [&] {
    const Tile digits{executor.scratch<float>(kPlacesPerTask * stride_), stride_};
    return [&, digits](int64_t task) {
      const int64_t key_head = task / parts;
      const int first = task % parts * kPlacesPerTask;
      const int count = std::min(kPlacesPerTask, places_of(key_head) - first);
      if (count <= 0) return;
      for (int n = 0; n < count; ++n) {
        kernels_.choosing.round_to_digits(rows(key_head, first + n).data, stride_, factor(key_head),
                                          digits.data + n * digits.stride);
      }
      digits_.set(key_head, first, patch_of(digits, count, ceil_div(op_.k.size, 2)));
    };
  });
}

Estimator::Estimator(const Attention& op, const RoundedMeans& means, const Microkernels& kernels,
                     Executor& executor)
    : means_(means),
      kernels_(kernels),
      size_(op.k.size),
      wanted_(op.selection.count),
      doubt_(2 * error_bound(size_)) {
  const int64_t stride = round_up(size_, kernels.lanes);
  digits_ = {executor.scratch<float>(kRankedRowsPerTask * stride), stride};
  gathered_ = {executor.scratch<float>(stride * kMostInDoubt), kMostInDoubt};
  exact_ = {executor.scratch<float>(kRowsPerProduct * kMostInDoubt), kMostInDoubt};
  std::fill_n(digits_.data, kRankedRowsPerTask * stride, 0.f);
}

bool Estimator::estimate(int64_t key_head, Tile queries, int rows, PlaceRange places,
                         Tile estimates) {
  if (means_.factor(key_head) == 0) return false;
  float squares[kRankedRowsPerTask];
  const Patch all = patch_of(queries, rows, size_);
  kernels_.row_dots(all, all, squares);
  for (int n = 0; n < rows; ++n) {
    const float factor = factor_for(squares[n]);
    if (factor == 0) return false;
    kernels_.choosing.round_to_digits(queries.data + n * queries.stride, size_, factor,
                                      digits_.data + n * digits_.stride);
  }
  means_.digits().score(key_head, digits_, rows, places, estimates);
  return true;
}

bool Estimator::choose(int64_t key_head, const float* query, int first_place,
                       const Candidates& candidates, const Offer& offer, Ranking& ranking,
                       uint32_t* ids) {
  Ranking::Shortlist list = ranking.shortlist(candidates, offer, doubt_);
  const Cut cut = ranking.cut(list);
  // A block far below the cut loses to all that pass it, which are enough.
  ranking.shorten(list, cut.threshold - doubt_);
  if (list.count > wanted_) {
    // One far above beats all that do not pass. It is sure of its place if the others are too few.
    const float sure = cut.passing == wanted_ ? cut.threshold + doubt_ : kInfinity;
    int count = 0, in_list[kMostInDoubt];
    for (int n = 0; n < list.count; ++n) {
      if (!(list.scores[n] <= sure)) {
        list.scores[n] = std::numeric_limits<float>::quiet_NaN();
        continue;
      }
      if (count == kMostInDoubt) return false;
      in_list[count] = n;
      doubted_[count++] = list.numbers[n];
    }
    score_doubted(query, means_.rows(key_head, first_place), count);
    for (int n = 0; n < count; ++n) list.scores[in_list[n]] = exact_.data[n];
  }
  ranking.finish(candidates, offer, list, ids);
  return true;
}

void Estimator::score_doubted(const float* query, Tile means, int count) {
  const int width = round_up(count, kernels_.lanes);
  std::fill(doubted_ + count, doubted_ + width, doubted_[0]);
  kernels_.gather_transposed(means, doubted_, width, means.stride, gathered_, {});
  const Product::Term term{query, gathered_.data, size_};
  kernels_.floats.multiply(product_of(term, 0, 1, gathered_.stride, width, exact_));
}

}  // namespace blocksparse::cpu
