// The tables that the tiled and the decoding kernels walk under a selection, made from its ids.
//
// Each row has room for as many entries as it has ids, so rows are made independently. No element
// mask is stored: an entry that is no full block has its own number in `rows` for a mask id.
#pragma once

#include <algorithm>

#include "kernels/common/attention/sequence.h"
#include "kernels/cpu/runtime/executor.h"

namespace blocksparse::cpu {

// Gives `op` its `rows` and `masks`, and `row_groups` if wanted and of use. They last as long as
// the executor. `op` need not have been checked.
void make_selection_tables(Attention& op, bool wants_groups, Executor& executor);

// What the mask ids of one head of one sequence mean.
class SelectionMasks {
 public:
  explicit SelectionMasks(const Sequence& sequence)
      : size_(sequence.op().block_size()),
        lead_(sequence.op().selection.is_causal ? sequence.q_shift - sequence.k_shift + 1
                                                : 2 * kMaxLength) {
    const Attention& op = sequence.op();
    if (!op.selection.is_per_query) return;
    choosers_ = reinterpret_cast<const uint64_t*>(op.masks.bytes) +
                op.selection.table_number(sequence.sample, sequence.head) * op.rows.records;
  }

  // Of the block that starts at `key`, the keys that `query` sees.
  uint64_t word(uint32_t id, int query, int key) const {
    if (id != kFullBlock && choosers_ && !(choosers_[id] >> (query & (size_ - 1)) & 1)) return 0;
    return first_bits(std::min(size_, query + lead_ - key));
  }

 private:
  int size_;
  int lead_;                            // a query sees the keys below its position plus this
  const uint64_t* choosers_ = nullptr;  // for each entry, a bit for each query that has chosen it
};

}  // namespace blocksparse::cpu
