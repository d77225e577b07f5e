// The tokens of a warp's cells, by which the options go. They are its positions, unless the layout
// is reordered or a selection has shifted those.
#pragma once

#include "kernels/cuda/attention/walk/view.h"

namespace blocksparse::cuda {

// Made where it is used, so that it holds no registers meanwhile.
class TokenMap {
 public:
  BS_DEVICE explicit TokenMap(const Sequence& sequence, bool is_identity = false)
      : op_(sequence.op()), is_identity_(is_identity) {
    if (is_identity || !op_.selection.is_given) return;
    const Sequence again = anew(sequence);
    q_shift_ = again.q_shift;
    k_shift_ = again.k_shift;
  }

  // Of a query or of a key. Anything for a slot that has none.
  BS_DEVICE int at(Owner side, int position) const {
    if (is_identity_) return position;
    const bool is_key = side == Owner::kKeys;
    const uint32_t* tokens = is_key ? op_.k_order.tokens : op_.q_order.tokens;
    if (!tokens || position >= (is_key ? op_.keys.length : op_.queries.length))
      return position + (is_key ? k_shift_ : q_shift_);
    return load_global<uint32_t>(tokens + position) % kMaxLength;
  }

 private:
  const Attention& op_;
  bool is_identity_;
  int q_shift_ = 0, k_shift_ = 0;
};

BS_DEVICE int query_row_of(const Sequence& sequence, int token) {
  return sequence.queries.row_of(token - sequence.q_shift);
}
BS_DEVICE int key_row_of(const Sequence& sequence, int token) {
  return sequence.keys.row_of(token - sequence.k_shift);
}

BS_DEVICE constexpr Owner other_side(Owner side) {
  return side == Owner::kKeys ? Owner::kQueries : Owner::kKeys;
}

template <Owner kOwner, int kUnits>
class CellTokens {
 public:
  // Each quad looks up its unit for the whole warp.
  BS_DEVICE CellTokens(const Sequence& sequence, const LaneSeats& own, const View<kUnits>& view) {
    const TokenMap map(sequence);
    BS_UNROLL
    for (int n = 0; n < 2; ++n) {
      own_[n] = map.at(kOwner, opaque(own.at[n].position));
      of_quad_[n] =
          map.at(other_side(kOwner), view.position + 2 * (opaque(thread_index()) % 4) + n);
    }
  }

  BS_DEVICE int own(int half) const { return own_[half]; }

  // Calls visit(cell, its query's token, its key's). All lanes take part.
  template <class Visit>
  BS_DEVICE void for_each(Visit visit) const {
    int gathered[2];
    Sums<kUnitRows * kUnits>::for_each_cell([&](Cell cell) {
      if (cell.half == 0)
        gathered[cell.odd] = shuffle(of_quad_[cell.odd], 4 * cell.unit + index_in_quad());
      if constexpr (kOwner == Owner::kKeys) {
        visit(cell, gathered[cell.odd], own_[cell.half]);
      } else {
        visit(cell, own_[cell.half], gathered[cell.odd]);
      }
    });
  }

 private:
  int own_[2], of_quad_[2];
};

}  // namespace blocksparse::cuda
