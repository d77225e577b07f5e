// A warp's terms of the biases' gradients, added to its copy of them in a fixed order.
#pragma once

#include "kernels/cuda/attention/walk/tokens.h"
#include "kernels/cuda/primitives/partial_sums.h"

namespace blocksparse::cuda {

// Either `dense`, or some of the other two.
struct BiasSums {
  PartialSums relative;  // [batch, heads, 2 * reach + 1]
  PartialSums alibi;     // [batch, heads]
  PartialSums dense;
  DenseBias dense_shape;

  int64_t size() const { return relative.size + alibi.size + dense.size; }
};

// For a warp that owns queries.
template <int kUnits>
class BiasTerms {
  static constexpr int kWidth = kUnitRows * kUnits;
  // Padded against bank conflicts, but for the narrowest tiles, which have no room to spare.
  static constexpr int kStagedRowBytes = (kWidth + (kWidth > 16 ? 8 : 0)) * sizeof(float);

 public:
  static constexpr int kStagedBytes = kUnitRows * kStagedRowBytes;

  BS_DEVICE BiasTerms(const Sequence& sequence, const LaneSeats& own, const BiasSums& sums,
                      int64_t copy, int staged)
      : sequence_(sequence), own_(own), sums_(sums), copy_(copy), staged_(staged) {}

  // The gradients of the scores, which are 0 where hidden. All lanes take part.
  BS_DEVICE void add(const Sums<kWidth>& terms, const View<kUnits>& view) {
    const Tokens tokens(sequence_, own_, view);
    bool must_scatter = sums_.dense.first;
    if (!must_scatter) {
      // Many cells share the slope and relative_bias's two ends, so those are summed in registers.
      tokens.for_each([&](Cell cell, int i, int j) {
        const int distance = j - i;
        const float term = terms[cell];
        of_slope_ -= term * fabsf(distance);
        if (distance <= -reach()) {
          of_first_ += term;
        } else if (distance >= reach()) {
          of_last_ += term;
        } else {
          must_scatter |= term != 0;
        }
      });
    }
    if (any_lane(must_scatter)) scatter(terms, view, tokens);
  }

  BS_DEVICE void finish() const {
    const float first = sum_of_lanes(32, of_first_), last = sum_of_lanes(32, of_last_);
    const float slope = sum_of_lanes(32, of_slope_);
    if (lane_index() == 0 && sums_.relative.first) {
      add_global(relative_sums(), first);
      add_global(relative_sums() + 2 * reach(), last);
    }
    if (lane_index() == 0 && sums_.alibi.first) add_global(sums_.alibi.copy(copy_) + head(), slope);
    sync_warp();
  }

 private:
  using Tokens = CellTokens<Owner::kQueries, kUnits>;

  BS_DEVICE const Attention& op() const { return sequence_.op(); }
  BS_DEVICE int reach() const { return op().scores.biases.relative.reach; }
  BS_DEVICE int64_t head() const { return sequence_.sample * op().q.heads + sequence_.head; }
  BS_DEVICE float* relative_sums() const {
    return sums_.relative.copy(copy_) + head() * (2 * reach() + 1);
  }

  // Null for a term that has none, or is summed in a register.
  BS_DEVICE float* place_of(int i, int j) const {
    if (!sums_.dense.first)
      return -reach() < j - i && j - i < reach() ? relative_sums() + reach() + (j - i) : nullptr;
    const DenseBias& shape = sums_.dense_shape;
    const int row = query_row_of(sequence_, i), column = key_row_of(sequence_, j);
    if (!shape.contains(row, column)) return nullptr;
    return sums_.dense.copy(copy_) + shape.row_index(sequence_.sample, sequence_.head, row) +
           column;
  }

  // A query at a time, with a key in each lane: no two of its keys have the same place.
  BS_DEVICE void scatter(const Sums<kWidth>& terms, const View<kUnits>& view,
                         const Tokens& tokens) const {
    constexpr int kPerLane = ceil_div(kWidth, 32);
    const TokenMap map(sequence_);
    int keys[kPerLane];
    BS_UNROLL
    for (int n = 0; n < kPerLane; ++n) {
      const int column = (32 * n + lane_index()) % kWidth;
      keys[n] = map.at(Owner::kKeys, view.position_of(column / kUnitRows) + column % kUnitRows);
    }
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      BS_UNROLL
      for (int unit = 0; unit < kUnits; ++unit) {
        store_shared(staged_at(quad_index(), kUnitRows * unit + 2 * index_in_quad()),
                     float2{terms[Cell{unit, half, 0}], terms[Cell{unit, half, 1}]});
      }
      sync_warp();
      BS_NO_UNROLL
      for (int row = 0; row < kUnitRows; ++row) {
        const int query = shuffle(tokens.own(half), 4 * row);
        BS_UNROLL
        for (int n = 0; n < kPerLane; ++n) {
          const int column = 32 * n + lane_index();
          const float term = column < kWidth ? load_shared<float>(staged_at(row, column)) : 0;
          float* place = place_of(query, keys[n]);
          if (term != 0 && place) add_global(place, term);
        }
        sync_warp();  // which orders this query's additions before the next one's
      }
    }
  }

  BS_DEVICE int staged_at(int row, int column) const {
    return staged_ + row * kStagedRowBytes + column * static_cast<int>(sizeof(float));
  }

  const Sequence& sequence_;
  const LaneSeats& own_;
  const BiasSums& sums_;
  int64_t copy_;
  int staged_;  // the address of the warp's room for 8 rows of terms
  float of_first_ = 0, of_last_ = 0, of_slope_ = 0;
};

}  // namespace blocksparse::cuda
