#include "kernels/cpu/masks/tables.h"

#include <algorithm>

#include "kernels/cpu/masks/narrowing.h"
#include "kernels/cpu/selection/tables.h"

namespace blocksparse::cpu {
namespace {

// All groups point to one list of all key blocks.
GroupTable table_of_all_blocks(const Attention& op, int members, Executor& executor) {
  const int groups = ceil_div(op.queries.blocks, members), records = groups + op.keys.blocks;
  uint32_t* const words = executor.scratch<uint32_t>(int64_t{records} * (2 + members));
  uint32_t* word = words;
  for (int group = 0; group < groups; ++group) {
    *word++ = groups;
    *word++ = op.keys.blocks;
    for (int row = group * members; row < (group + 1) * members; ++row)
      *word++ = row < op.queries.blocks ? row : kSpare;
  }
  for (int block = 0; block < op.keys.blocks; ++block) {
    *word++ = block;
    *word++ = first_bits(members);
    word = std::fill_n(word, members, kFullBlock);
  }
  return {words, 1, records, groups, members};
}

void make_tables_of_all_blocks(Attention& op, bool wants_groups, Executor& executor) {
  const int members = kGroupPositions / op.block_size();
  op.rows = table_of_all_blocks(op, 1, executor);
  if (wants_groups && members > 1) op.row_groups = table_of_all_blocks(op, members, executor);
  op.has_own_tables = true;
}

}  // namespace

void fold_mask_of_keys(Attention& op, Executor& executor) {
  if (!op.mask.goes_by_keys_alone()) return;
  const int64_t keys = op.k_side.rows;
  uint8_t* folded = executor.scratch<uint8_t>(op.batch * keys);
  for (int64_t sample = 0; sample < op.batch; ++sample) {
    const auto* own = static_cast<const uint8_t*>(op.mask.row(sample, 0, 0).data);
    std::copy_n(own, keys, folded + sample * keys);
  }
  for (int64_t at = 0; op.key_mask && at < op.batch * keys; ++at)
    folded[at] = op.key_mask[at] ? folded[at] : 0;
  op.key_mask = folded;
  op.mask = {};
}

void make_tables(Attention& op, bool wants_groups, Executor& executor) {
  if (op.selection.is_all) {
    make_tables_of_all_blocks(op, wants_groups, executor);
  } else if (op.selection.is_given) {
    make_selection_tables(op, wants_groups, executor);
  }
  // Each sequence of a pack would get a record for every row of the pack. That is in proportion
  // only to a mask, or to a bias that has a row for each query.
  const bool is_too_large =
      op.is_packed() && !op.mask.is_given() && op.scores.biases.dense.row_stride == 0;
  if (op.may_hide_blocks() && !is_too_large) narrow_tables(op, wants_groups, executor);
}

}  // namespace blocksparse::cpu
