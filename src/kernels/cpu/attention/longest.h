// The length of the longest packed sequence. Unlike a GPU's host code, the CPU can read the bounds
// before it plans.
#pragma once

#include <algorithm>

#include "kernels/common/attention/attention.h"

namespace blocksparse::cpu {

// The rows of queries, or of keys, that one sequence may have. `op` need not have been checked.
inline int most_rows(const Attention& op, Extent Placement::* side) {
  if (!op.is_packed()) return (side == &Placement::queries ? op.q_side : op.k_side).rows;
  int most = 0;
  for (int64_t sequence = 0; sequence < op.sequences; ++sequence)
    most = std::max(most, (op.placement(sequence).*side).count);
  return most;
}

// Working memory grows with the number of key blocks, so under a selection that is cut down to what
// the longest sequence needs.
inline void shorten_keys(Attention& op) {
  if (!op.selection.is_given || !op.is_packed()) return;
  op.keys.length = most_rows(op, &Placement::keys);
  op.keys.blocks = ceil_div(op.keys.length, op.keys.block_size);
}

}  // namespace blocksparse::cpu
