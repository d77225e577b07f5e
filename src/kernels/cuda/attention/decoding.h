// A few queries would leave most of a tile and of the chip idle, and so would queries that each
// have their own keys. So the heads that share keys fill the tile, and the keys are split over
// thread blocks.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/selection/tables.h"

namespace blocksparse::cuda {

// A task is a split of a piece of a group of the table `rows`.
struct Decoding {
  int folded_heads = 0;  // 0 unless decoding
  int pieces = 1;        // of the group's queries, times those heads
  int splits = 1;        // each has its own `out` and `lse`, stacked along the batch
};

// Folded heads share one table, and one hash of each key for dropout.
inline int foldable_heads(const Attention& op) {
  const bool share_a_table =
      op.sharing.sharers % op.heads_per_key_head == 0 && op.mask.head_stride == 0;
  const bool folds = share_a_table && op.dropout_rate == 0 && op.heads_per_key_head <= 1024;
  return folds ? op.heads_per_key_head : 1;
}

inline bool is_decoding(const Attention& op) {
  constexpr int kMostQueries = 16, kLeastHeads = 4;  // fewer would leave too many seats empty
  if (op.is_packed()) return false;
  return op.q.axis.length <= kMostQueries ||
         (op.selection.is_per_query && foldable_heads(op) >= kLeastHeads);
}

// Under a selection. Where each query is a member, its heads take a power of two of the seats.
inline QueryGroups decoding_groups(const Attention& op) {
  if (!op.selection.is_per_query) return {op.block_size(), 1};
  int members = 8;
  while (members > 1 && members * foldable_heads(op) > kGroupPositions) members /= 2;
  return {1, members};
}

// Sets `decoding`, for thread blocks of `own_rows` queries.
inline Grid plan_decoding(const Attention& op, int own_rows, Decoding& decoding) {
  constexpr int kMostSplits = 64, kKeysPerSplit = 256;
  const int heads = foldable_heads(op);
  const int seats =
      op.rows.members > 1 ? kGroupPositions : std::min(op.q.axis.length, op.block_size()) * heads;
  const int pieces = ceil_div(seats, own_rows);
  const int64_t groups = op.selection.is_given ? op.rows.groups : op.query_blocks();
  const Grid whole{op.batch, op.q.heads / heads, groups * pieces};
  const int64_t wanted = 2 * multiprocessors() / (whole.samples * whole.heads * whole.parts);
  const int64_t keys = op.is_paged() ? op.k_side.limit : op.k_side.rows;
  const int splits = clamp(std::min(wanted, keys / kKeysPerSplit), 1, kMostSplits);
  decoding = {heads, pieces, splits};
  return {whole.samples, whole.heads, whole.parts * splits};
}

}  // namespace blocksparse::cuda
