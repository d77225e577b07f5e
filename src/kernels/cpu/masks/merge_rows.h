// Makes the entries of a group of rows from those of its members.
#pragma once

#include <algorithm>

#include "kernels/common/sparsity/group_table.h"
#include "kernels/common/sparsity/mask.h"

namespace blocksparse::cpu {

// Uses up the members' spans in `left`, writes from `entry` on, and returns the number of entries.
// Their flags say only which members have a block.
inline uint32_t merge_rows(const GroupTable& rows, LineTable::Span* left, int members,
                           uint32_t* entry) {
  const auto next_of = [&](int m) { return left[m].count ? rows.cross(left[m].offset) : kSpare; };
  for (uint32_t count = 0;; ++count, entry += 2 + members) {
    uint32_t block = kSpare, flags = 0;
    for (int m = 0; m < members; ++m) block = std::min(block, next_of(m));
    if (block == kSpare) return count;
    for (int m = 0; m < members; ++m) {
      const uint32_t has = next_of(m) == block;
      entry[2 + m] = left[m].count ? rows.mask_id(left[m].offset, 0) * has : kFullBlock;
      flags |= has << m;
      left[m] = {left[m].offset + has, left[m].count - has};
    }
    entry[0] = block;
    entry[1] = flags;
  }
}

}  // namespace blocksparse::cpu
