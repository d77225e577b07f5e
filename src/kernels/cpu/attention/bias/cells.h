// Which elements of the dense bias, or of its gradient, a panel's scores have.
#pragma once

#include "kernels/cpu/attention/tiled/row_walk.h"
#include "kernels/cpu/runtime/tile_cache.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {

class BiasCells {
 public:
  // Adjacent keys of the panel that have adjacent columns.
  struct Keys {
    int first, column, count;
    Units seeing;
    int ahead;  // columns to the keys that take their place in the next panel, if positive
  };

  explicit BiasCells(const RowWalk& walk) : walk_(walk) {
    const Sequence& sequence = walk.tile().sequence;
    const uint32_t* tokens = walk.panel().key_tokens;
    int first = 0;
    for (const KeyRun& run : walk) {
      if (tokens) {
        for (int n = 0; n < run.keys; ++n) {
          const int64_t token = tokens[run.first_key + n];
          if (token < sequence.op().k_side.rows) append({first + n, int(token), 1, run.seeing, 0});
        }
      } else {
        const int start = run.first_key - sequence.k_shift;
        const Extent keys = sequence.keys.within(start, run.keys);
        const int ahead =
            int(walk.block_after(run) - walk.block_of(run)) * sequence.op().block_size();
        append(
            {first + keys.first - start, keys.row_of(keys.first), keys.count, run.seeing, ahead});
      }
      first += run.keys;
    }
  }

  const Keys* begin() const { return keys_; }
  const Keys* end() const { return keys_ + count_; }

  // The index of the first element in the row of a lane's query.
  int64_t row_start(const DenseBias& bias, int lane) const {
    const Sequence& sequence = walk_.tile().sequence;
    const int row = sequence.queries.row_of(walk_.panel().positions[lane] - sequence.q_shift);
    return bias.row_index(sequence.sample, sequence.head, row);
  }

  // The elements of some keys, in a tile whose queries are contiguous.
  Patch patch(const DenseBias& bias, int column, int count) const {
    return {bias.elements + (row_start(bias, 0) + column), bias.row_stride, walk_.tile().lane_count,
            count};
  }

  // Has the products prefetch the next panel's elements. The hardware cannot follow so many rows.
  void expect_next(const DenseBias& bias, Lookahead& lookahead) const {
    if (bias.rows == 1 || !walk_.tile().is_contiguous) return;
    for (const Keys& keys : *this) {
      if (keys.ahead > 0) expect(lookahead, patch(bias, keys.column + keys.ahead, keys.count));
    }
    lookahead.pace = std::max(lookahead.pace, kBiasRowsPerRegisterTile);
  }

  // Calls visit(lane, index of its row's first element, keys) for each query, and the keys that its
  // unit sees. All of them lie inside the tensor, and in live blocks.
  template <class Visit>
  void for_each(const DenseBias& bias, Visit visit) const {
    walk_.tile().for_each_query([&](int lane, int64_t) {
      const int64_t start = row_start(bias, lane);
      for (const Keys& keys : *this) {
        if (keys.seeing >> lane / kUnit & 1) visit(lane, start, keys);
      }
    });
  }

 private:
  void append(const Keys& keys) {
    if (count_ > 0) {
      Keys& last = keys_[count_ - 1];
      if (last.first + last.count == keys.first && last.column + last.count == keys.column &&
          last.seeing == keys.seeing) {
        last.count += keys.count;
        return;
      }
    }
    if (keys.count > 0) keys_[count_++] = keys;
  }

  const RowWalk& walk_;
  Keys keys_[kPanelKeys];
  int count_ = 0;
};

}  // namespace blocksparse::cpu
