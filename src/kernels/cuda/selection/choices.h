// The ids of one table of a selection, as the kernels that list them see them.
#pragma once

#include "kernels/common/attention/packing.h"
#include "kernels/common/attention/sequence.h"
#include "kernels/cuda/primitives/lanes.h"

namespace blocksparse::cuda {

// A row of ids has chosen a block, which is counted in shifted positions.
struct Choice {
  uint32_t row, block;

  BS_DEVICE bool exists() const { return block != kSpare; }
};

// The element masks of a selection. Mask n, below kPatterns, shows all keys to the queries whose
// bit among each 8 is set in n. Each block of queries in each table then has two masks of its own,
// for the key blocks that its causal diagonal may cross. In a pack, each of a member's 8 queries
// may have another diagonal. So there are 8 masks, and the nth serves the block of each member's
// nth.
constexpr uint32_t kPatterns = 255, kAllQueries = 0xff;

BS_INLINE constexpr int diagonal_masks(bool is_packed) { return is_packed ? 8 : 2; }

template <bool kIsPacked>
class Choices {
 public:
  BS_DEVICE Choices(const Attention& op, int64_t table)
      : op_(op),
        table_(table),
        placement_(kIsPacked ? Placement{} : op.placement(table / op.selection.heads)),
        ids_(op.selection.ids +
             op.selection.index(table / op.selection.heads, 0, table % op.selection.heads)),
        shift_(count_bits(op.keys.block_size - 1)) {}

  // Id number n of the table, row by row. It does not exist if no query could see a key through it.
  BS_DEVICE Choice at(uint32_t n) const {
    const Selection& selection = op_.selection;
    const uint32_t row = n / static_cast<uint32_t>(selection.count);
    const int64_t of_other_heads = row * (selection.heads - 1) * selection.count;
    const Placement placement = placement_of(row);
    const uint32_t block =
        load_global<uint32_t>(ids_ + of_other_heads + n) - (placement.k_shift >> shift_);
    const Extent queries =
        placement.queries.within(row * selection.queries_per_row, selection.queries_per_row);
    const bool exists = block < static_cast<uint32_t>(op_.keys.blocks) && queries.count > 0 &&
                        placement.keys.overlaps(block << shift_, op_.keys.block_size) &&
                        keys_seen(placement, queries.end() - 1, block) > 0;
    return {row, exists ? block : kSpare};
  }

  // How many of a block's keys causality leaves to a query. May be negative, or past the block.
  BS_DEVICE int keys_seen(int query, int block) const {
    return keys_seen(placement_of(query), query, block);
  }

  // The key block for which a query has a row in one of the diagonal masks. May be negative.
  BS_DEVICE int diagonal_block(int query, int which) const {
    const int first = kIsPacked ? query / 8 * 8 + which : query >> shift_ << shift_;
    return (diagonal_at(placement_of(first), first) >> shift_) + (kIsPacked ? 0 : which);
  }

  // For a member that starts at `query`, and whose queries in `pattern` have chosen the block.
  BS_DEVICE uint32_t mask_id(int query, int block, uint32_t pattern) const {
    if constexpr (kIsPacked) {
      for (int n = 0; n < 8 && op_.selection.is_causal; ++n) {
        if (pattern >> n & 1 && keys_seen(query + n, block) < op_.keys.block_size)
          return diagonal_mask_id(query, n);
      }
    } else if (keys_seen(query, block) < op_.keys.block_size) {
      return diagonal_mask_id(query, block - diagonal_block(query, 0));
    }
    return pattern == kAllQueries ? kFullBlock : pattern;
  }
  BS_DEVICE uint32_t diagonal_mask_id(int query, int which) const {
    return kPatterns +
           diagonal_masks(kIsPacked) * (table_ * op_.q.axis.blocks + (query >> shift_)) + which;
  }

 private:
  // Of the sequence that has this row. It is empty for a row past a pack's last bound.
  BS_DEVICE Placement placement_of(int row) const {
    if constexpr (!kIsPacked) return placement_;
    const int64_t sequence = sequence_of_query(op_, 0, row);
    return sequence < op_.sequences ? op_.placement(sequence) : Placement{};
  }

  BS_DEVICE int keys_seen(const Placement& placement, int query, int block) const {
    if (!op_.selection.is_causal) return op_.keys.block_size;
    return diagonal_at(placement, query) + 1 - (block << shift_);
  }

  // The position among the keys' that equals a query's own.
  static BS_DEVICE int diagonal_at(const Placement& placement, int query) {
    return query + placement.q_shift - placement.k_shift;
  }

  const Attention& op_;
  int64_t table_;
  Placement placement_;
  const uint32_t* ids_;
  int shift_;
};

}  // namespace blocksparse::cuda
