// Which elements of the dense bias, or of its gradient, a panel's scores have.
#pragma once

#include "kernels/cpu/attention/tiled/row_walk.h"

namespace blocksparse::cpu {

class BiasCells {
 public:
  // Adjacent keys of the panel that have adjacent columns.
  struct Keys {
    int first, column, count;
    Units seeing;
  };

  explicit BiasCells(const RowWalk& walk) : walk_(walk) {
    const Sequence& sequence = walk.tile().sequence;
    const uint32_t* tokens = walk.panel().key_tokens;
    int first = 0;
    for (const KeyRun& run : walk) {
      if (tokens) {
        for (int n = 0; n < run.keys; ++n) {
          const int64_t token = tokens[run.first_key + n];
          if (token < sequence.op().k_side.rows) append({first + n, int(token), 1, run.seeing});
        }
      } else {
        const int start = run.first_key - sequence.k_shift;
        const Extent keys = sequence.keys.within(start, run.keys);
        append({first + keys.first - start, keys.row_of(keys.first), keys.count, run.seeing});
      }
      first += run.keys;
    }
  }

  const Keys* begin() const { return keys_; }
  const Keys* end() const { return keys_ + count_; }

  // Calls visit(lane, index of its row's first element, keys) for each query, and the keys that its
  // unit sees. All of them lie inside the tensor, and in live blocks.
  template <class Visit>
  void for_each(const DenseBias& bias, Visit visit) const {
    const Sequence& sequence = walk_.tile().sequence;
    walk_.tile().for_each_query([&](int lane, int64_t) {
      const int row = sequence.queries.row_of(walk_.panel().positions[lane] - sequence.q_shift);
      const int64_t start = bias.row_index(sequence.sample, sequence.head, row);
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
