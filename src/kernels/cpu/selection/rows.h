// The sequences and key heads to which the rows of top_blocks' ids belong.
#pragma once

#include <algorithm>

#include "kernels/common/attention/packing.h"
#include "kernels/common/attention/sequence.h"

namespace blocksparse::cpu {

// Counted through all samples.
inline int64_t key_head_of(const Sequence& sequence) {
  return sequence.sample * sequence.op().k.heads + sequence.key_head;
}

// Calls visit(sequence, first row, rows) for each sequence's part of some rows of one head of ids.
// Returns the row at which the last one ends: any later rows are past the end of a pack.
template <class Visit>
int for_each_sequence_in(const Attention& op, int64_t sample, int64_t head, int row, int end,
                         Visit visit) {
  while (row < end) {
    const int64_t index = sequence_of_query(op, sample, row);
    if (index == op.sequences) break;
    const Sequence sequence(op, index, head * op.selection.sharers);
    const int own_end = op.is_packed() ? std::min(end, sequence.queries.end()) : end;
    visit(sequence, row, own_end - row);
    row = own_end;
  }
  return row;
}

}  // namespace blocksparse::cpu
