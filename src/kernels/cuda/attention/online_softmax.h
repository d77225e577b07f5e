// The softmax of a warp's 16 rows, whose scores arrive a tile at a time.
//
//   weight = 2^(factor x - base)      total = sum of the weights      lse = base + log2(total)
//
// Any base gives the same result. It need only stay near the row's greatest score, so that no
// weight overflows; it is raised, and the sums so far rescaled, only when a score is well past it.
// Each row decides alone, so that not even its rounding depends on another row's scores.
#pragma once

#include "kernels/cuda/primitives/sums.h"

namespace blocksparse::cuda {

class OnlineSoftmax {
 public:
  // The factor is positive.
  BS_DEVICE explicit OnlineSoftmax(float factor) : factor_(factor) {}

  // Turns `x`, which is -inf where hidden, into weights, and keeps `sums` of earlier weights in
  // step with them.
  template <int kWidth, int kColumns>
  BS_DEVICE void weigh(Sums<kWidth>& x, Sums<kColumns>& sums) {
    const PerRow top = x.row_maxima();
    if (any_lane(has_huge_ || fmaxf(excess(top[0], 0), excess(top[1], 1)) > kSlack)) {
      const bool has_sums = any_lane(total_[0] != 0 || total_[1] != 0);
      const PerRow factors = raise_bases(top);
      if (has_sums) sums.scale_rows(factors);
      has_huge_ = any_lane(is_huge(0) || is_huge(1));
    }
    if (has_huge_) {
      x.map([&](float dot, int half) {
        return fast_exp2(is_huge(half) ? rounded_product(dot, factor_) - base_[half]
                                       : excess(dot, half));
      });
    } else {
      x.map([&](float dot, int half) { return fast_exp2(excess(dot, half)); });
    }
    total_ += x.row_sums();
  }

  // This lane's state, which it then forgets.
  BS_DEVICE float4 release() {
    const float4 state{base_[0], base_[1], total_[0], total_[1]};
    *this = OnlineSoftmax(factor_);
    return state;
  }

  // Takes in a released state of other keys. Returns the factors for the sums that go with that.
  template <int kColumns>
  BS_DEVICE PerRow merge(float4 other, Sums<kColumns>& sums) {
    const PerRow bases = {{other.x, other.y}}, totals = {{other.z, other.w}};
    PerRow own, theirs;
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float base = fmaxf(base_[half], bases[half]);
      own[half] = fast_exp2(base_[half] - base);
      theirs[half] = fast_exp2(bases[half] - base);
      total_[half] = total_[half] * own[half] + totals[half] * theirs[half];
      base_[half] = base;
    }
    sums.scale_rows(own);
    return theirs;
  }

  // After the last tile. 0 for a row that has seen nothing.
  BS_DEVICE float total(int half) const { return sum_of_lanes(4, total_[half]); }
  BS_DEVICE float lse(int half, float total) const {
    return (base_[half] + fast_log2(total)) * kLn2;
  }

 private:
  static constexpr float kSlack = 8;  // weights up to 2^8 are safe in float16
  // A base is a rounded product, and the fused multiply-add does not round. Past this the two could
  // differ by whole bits, so the scores are rounded first as well.
  static constexpr float kHuge = 0x1p20f;

  BS_DEVICE float excess(float dot, int half) const { return fmaf(dot, factor_, -base_[half]); }
  BS_DEVICE bool is_huge(int half) const {
    return fabsf(base_[half]) > kHuge && base_[half] != kLowest;
  }

  // Returns the factors for the sums so far.
  BS_DEVICE PerRow raise_bases(PerRow top) {
    PerRow rescale;
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float dot = max_of_lanes(4, top[half]), before = base_[half];
      if (excess(dot, half) > kSlack || is_huge(half))
        base_[half] = fmaxf(before, rounded_product(dot, factor_));
      rescale[half] = fast_exp2(before - base_[half]);
      total_[half] *= rescale[half];
    }
    return rescale;
  }

  float factor_;
  PerRow base_ = {{kLowest, kLowest}};  // finite, so that hidden scores need no guard
  PerRow total_ = {};                   // of this lane's cells
  bool has_huge_ = false;               // in any row of the warp
};

}  // namespace blocksparse::cuda
