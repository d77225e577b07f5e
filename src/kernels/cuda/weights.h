// Applies the rules of common/scores.h and common/dropout.h to a warp's cells.
#pragma once

#include "kernels/cuda/view.h"

namespace blocksparse::cuda {

struct DeviceMath {
  static BS_DEVICE float exp2(float x) { return fast_exp2(x); }
  static BS_DEVICE float quotient(float x, float y) { return fast_quotient(x, y); }
  static BS_DEVICE float real(int x) { return x; }
};

template <class Tiles>
class Scoring {
 public:
  BS_DEVICE Scoring(const Sequence& sequence, const LaneSlots& own)
      : sequence_(sequence),
        own_(own),
        plain_factor_(is_plain() ? sequence.score_rule().plain_factor() : 0) {}

  // Calls visit(cell, its Score).
  template <class Visit>
  BS_DEVICE void for_each_score(const Sums<Tiles::kWidth>& dots, const View<Tiles::kUnits>& view,
                                Visit visit) const {
    if (is_plain()) {
      return dots.for_each_cell(
          [&](Cell cell) { visit(cell, Score<float>{dots[cell] * plain_factor_, 1}); });
    }
    const ScoreRule rules[] = {sequence_.sharer(own_.at[0].head_step).score_rule(),
                               sequence_.sharer(own_.at[1].head_step).score_rule()};
    int first = 0;  // the position of a cell's unit
    dots.for_each_cell([&](Cell cell) {
      if (cell.bit() % 4 == 0) first = view.position_of(cell.unit);
      const int own = own_.at[cell.half].position, gathered = first + cell.column_in_unit();
      const bool owns_keys = Tiles::kOwner == Owner::kKeys;
      visit(cell, rules[cell.half].template score<DeviceMath>(
                      dots[cell], owns_keys ? gathered : own, owns_keys ? own : gathered));
    });
  }

  // Turns dot products into scores, but for a positive factor that the softmax applies for free.
  BS_DEVICE void apply(Sums<Tiles::kWidth>& x, const View<Tiles::kUnits>& view) const {
    if (is_factor_enough()) return;
    for_each_score(x, view, [&](Cell cell, Score<float> score) { x[cell] = score.in_bits; });
  }
  BS_DEVICE float factor_left() const { return is_factor_enough() ? plain_factor_ : 1; }

 private:
  BS_DEVICE bool is_plain() const { return Tiles::kPlain || sequence_.op().scores.is_plain(); }
  BS_DEVICE bool is_factor_enough() const { return plain_factor_ > 0; }

  const Sequence& sequence_;
  const LaneSlots& own_;
  float plain_factor_;  // 0 if the scores are not plain
};

// For rows that are all of one head.
template <class Tiles>
class DropoutDraws {
 public:
  BS_DEVICE DropoutDraws(const Sequence& sequence, const LaneSlots& own)
      : dropout_(Tiles::kPlain ? Dropout{} : sequence.dropout()),
        own_hashes_{hash(own.at[0].position, kOwnsKeys), hash(own.at[1].position, kOwnsKeys)} {}

  BS_DEVICE bool is_on() const { return dropout_.is_on(); }
  BS_DEVICE float kept_factor() const { return dropout_.kept_factor; }

  // Each quad hashes the positions of its unit for the whole warp.
  BS_DEVICE uint32_t kept_cells(const View<Tiles::kUnits>& view) const {
    uint32_t kept = 0;
    BS_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const uint32_t of_quad = hash(view.position + Cell{0, 0, odd}.column_in_unit(), !kOwnsKeys);
      BS_UNROLL
      for (int unit = 0; unit < Tiles::kUnits; ++unit) {
        const uint32_t gathered = shuffle(of_quad, 4 * unit + index_in_quad());
        BS_UNROLL
        for (int half = 0; half < 2; ++half) {
          if (dropout_.keeps(own_hashes_[half] + gathered))
            kept |= 1u << Cell{unit, half, odd}.bit();
        }
      }
    }
    return kept;
  }

 private:
  static constexpr bool kOwnsKeys = Tiles::kOwner == Owner::kKeys;

  BS_DEVICE uint32_t hash(uint32_t position, bool is_key) const {
    return is_key ? dropout_.of_key(position) : dropout_.of_query(position);
  }

  Dropout dropout_;
  uint32_t own_hashes_[2];
};

// The step that both backward passes share. From the dot products `x`, it turns the gradients `dx`
// of the weights after dropout into those of the scaled scores. They are 0 where hidden. `x`
// becomes the weights; for the keys' pass, 0 where hidden or dropped. statistics(cell) is of a
// cell's query.
template <class Tiles, class Statistics>
BS_DEVICE void to_score_gradients(Sums<Tiles::kWidth>& x, Sums<Tiles::kWidth>& dx,
                                  const View<Tiles::kUnits>& view, const Scoring<Tiles>& scoring,
                                  const DropoutDraws<Tiles>& dropout, Statistics statistics) {
  constexpr bool kOwnsKeys = Tiles::kOwner == Owner::kKeys;
  uint32_t kept = 0;
  if (dropout.is_on()) {
    kept = dropout.kept_cells(view);
    dx.keep(kept, 0);
  }
  scoring.for_each_score(x, view, [&](Cell cell, Score<float> score) {
    const QueryStatistics query = statistics(cell);
    const float weight = fast_exp2(QueryStatistics::exponent(score.in_bits, query.lse_bits));
    dx[cell] = weight * (dx[cell] * dropout.kept_factor() - query.mean) * score.slope;
    x[cell] = weight;
  });
  view.hide(dx, 0);
  if (!kOwnsKeys) return;
  view.hide(x, 0);
  if (dropout.is_on()) x.keep(kept, 0);
}

}  // namespace blocksparse::cuda
