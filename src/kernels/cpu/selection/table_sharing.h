// Which heads and sequences of the fused op have the same tables, of a layout or of a selection.
#pragma once

#include "kernels/common/attention/attention.h"

namespace blocksparse::cpu {

// Adjacent query heads that have one table: all, those of a key head, or one.
inline int64_t heads_per_table(const Attention& op) { return op.sharing.sharers; }

// Whether all sequences have the same positions and the same tables.
inline bool sequences_are_alike(const Attention& op) {
  return op.places_alike() && !op.sharing.varies_by_sequence;
}

// The part of a table that has the heads of one sequence.
inline GroupTable tables_of(const Attention& op, const GroupTable& all, int64_t sequence) {
  if (all.heads == 1) return all;
  GroupTable own = all.of_head(op.sharing.number(sequence, 0));
  own.heads = op.sharing.heads;
  return own;
}

}  // namespace blocksparse::cpu
