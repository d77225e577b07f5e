// Estimates of the scores from 16-bit integers, which multiply twice as fast as float32. They
// decide most blocks. The few that they leave in doubt get their float32 scores, so no id changes.
#pragma once

#include "kernels/cpu/selection/means.h"
#include "kernels/cpu/selection/panels.h"
#include "kernels/cpu/selection/ranking.h"

namespace blocksparse::cpu {

// The keys' means as digits, with one scale for each key head, and as float32 rows.
class RoundedMeans {
 public:
  // Whether estimates are faster for a row that has so many candidates.
  static bool pay_for(const Attention& op, int candidates);
  // Whether they can serve the call, and save more than it takes to round the means.
  static bool serve(const Attention& op, const KeyPlaces& places, const Microkernels& kernels);

  RoundedMeans(const Attention& op, const KeyPlaces& places, const Microkernels& kernels,
               Executor& executor);

  // Workers may call this side by side. Once it has had all means, `round` makes the digits.
  void keep(const SomeKeyMeans& means) const;
  void round(Executor& executor) const;

  // 0 for a key head that has no digits.
  float factor(int64_t key_head) const { return factors_[key_head]; }
  const Panels& digits() const { return digits_; }
  Tile rows(int64_t key_head, int place) const {
    return {rows_ + (key_head * places_.most() + place) * stride_, stride_};
  }

 private:
  const Attention& op_;
  const KeyPlaces& places_;
  const Microkernels& kernels_;
  int64_t key_heads_, stride_;
  float *rows_, *squares_, *factors_;  // the second has the square of each row's norm
  Panels digits_;
};

// One worker's way to choose by them.
class Estimator {
 public:
  Estimator(const Attention& op, const RoundedMeans& means, const Microkernels& kernels,
            Executor& executor);

  // As Panels::score, for up to kRankedRowsPerTask rows. Returns false if a query or a key is not
  // finite, or of an extreme size.
  bool estimate(int64_t key_head, Tile queries, int rows, PlaceRange places, Tile estimates);
  // As Ranking::choose, for the estimates of a query's scores from `first_place` on. Returns false
  // if they leave too many blocks in doubt.
  bool choose(int64_t key_head, const float* query, int first_place, const Candidates& candidates,
              const Offer& offer, Ranking& ranking, uint32_t* ids);

 private:
  static constexpr int kMostInDoubt = 64;

  // Gives the first `count` of `doubted_` their float32 scores, in the first row of `exact_`.
  void score_doubted(const float* query, Tile means, int count);

  const RoundedMeans& means_;
  const Microkernels& kernels_;
  int64_t size_;
  int wanted_;
  float doubt_;  // estimates that differ by more are in the order of the float32 scores
  Tile digits_, gathered_, exact_;
  uint32_t doubted_[kMostInDoubt];
};

}  // namespace blocksparse::cpu
