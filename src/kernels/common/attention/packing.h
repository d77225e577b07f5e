// Finds the packed sequence that holds a row, for work that goes through the whole pack.
#pragma once

#include "kernels/common/attention/attention.h"

namespace blocksparse {

// The first sequence that `is_at_or_past`, or `op.sequences`. The bounds need not be sound.
template <class Predicate>
BS_INLINE int64_t first_sequence(const Attention& op, Predicate is_at_or_past) {
  int64_t low = 0, high = op.sequences;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (is_at_or_past(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// `op.sequences` for a row of q past the last bound.
BS_INLINE int64_t sequence_of_query(const Attention& op, int64_t sample, int row) {
  if (!op.is_packed()) return sample;
  return first_sequence(op, [&](int64_t n) { return row < op.q_side.bounds[n + 1]; });
}

}  // namespace blocksparse
