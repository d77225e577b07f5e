// The ids of one table of a selection, as the kernels that list them see them.
#pragma once

#include "kernels/common/sequence.h"
#include "kernels/cuda/lanes.h"

namespace blocksparse::cuda {

// A row of ids has chosen a block, which is counted in shifted positions.
struct Choice {
  uint32_t row, block;

  BS_DEVICE bool exists() const { return block != kSpare; }
};

// The element masks of a selection. Mask n, below kPatterns, shows all keys to the queries whose
// bit among each 8 is set in n. Each block of queries in each table then has two masks of its own,
// for the key blocks that its causal diagonal may cross.
constexpr uint32_t kPatterns = 255, kAllQueries = 0xff;

class Choices {
 public:
  BS_DEVICE Choices(const Attention& op, int64_t table)
      : op_(op),
        table_(table),
        placement_(op.placement(table / op.selection.heads)),
        ids_(op.selection.ids +
             op.selection.index(table / op.selection.heads, 0, table % op.selection.heads)),
        shift_(count_bits(op.keys.block_size - 1)) {}

  // Id number n of the table, row by row. It does not exist if no query could see a key through it.
  BS_DEVICE Choice at(uint32_t n) const {
    const Selection& selection = op_.selection;
    const uint32_t row = n / static_cast<uint32_t>(selection.count);
    const int64_t of_other_heads = row * (selection.heads - 1) * selection.count;
    const uint32_t block =
        load_global<uint32_t>(ids_ + of_other_heads + n) - (placement_.k_shift >> shift_);
    const Extent queries =
        placement_.queries.within(row * selection.queries_per_row, selection.queries_per_row);
    const bool exists = block < static_cast<uint32_t>(op_.keys.blocks) && queries.count > 0 &&
                        placement_.keys.overlaps(block << shift_, op_.keys.block_size) &&
                        keys_seen(queries.end() - 1, block) > 0;
    return {row, exists ? block : kSpare};
  }

  // How many of a block's keys causality leaves to a query. May be negative, or past the block.
  BS_DEVICE int keys_seen(int query, int block) const {
    if (!op_.selection.is_causal) return op_.keys.block_size;
    return diagonal_at(query) + 1 - (block << shift_);
  }

  // The first of the two key blocks for the block of queries that has this one. May be negative.
  BS_DEVICE int first_diagonal_block(int query) const {
    return diagonal_at(query >> shift_ << shift_) >> shift_;
  }

  // For a member that starts at `query`, and whose queries in `pattern` have chosen the block.
  BS_DEVICE uint32_t mask_id(int query, int block, uint32_t pattern) const {
    if (keys_seen(query, block) >= op_.keys.block_size)
      return pattern == kAllQueries ? kFullBlock : pattern;
    return diagonal_mask_id(query, block - first_diagonal_block(query));
  }
  BS_DEVICE uint32_t diagonal_mask_id(int query, int which) const {
    return kPatterns + 2 * (table_ * op_.q.axis.blocks + (query >> shift_)) + which;
  }

 private:
  // The position among the keys' that equals a query's own.
  BS_DEVICE int diagonal_at(int query) const {
    return query + placement_.q_shift - placement_.k_shift;
  }

  const Attention& op_;
  int64_t table_;
  Placement placement_;
  const uint32_t* ids_;
  int shift_;
};

}  // namespace blocksparse::cuda
