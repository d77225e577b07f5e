// The tables of the fused op. blocksparse/_fused/tables.py builds them.
#pragma once

#include "kernels/common/sparsity/layout.h"

namespace blocksparse {

// A group is up to `members` rows of the layout, or columns, with the union of their live blocks.
// Each head has a record for each group, and then the entries to which those point:
//
//   group: offset of its entries, their count, and each member's line or kSpare
//   entry: block along the line, flags, and each member's mask id
//
// All heads have the same groups, in the same order.
// Entries ascend. Flag m says that member m has the block, and flag 8 + m that it has a mask there.
struct GroupTable {
  const uint32_t* words;  // [heads, records, 2 + members]
  int64_t heads, records;
  int groups, members;

  BS_INLINE GroupTable of_head(int64_t head) const {
    return {words + (heads == 1 ? 0 : head) * records * (2 + members), 1, records, groups, members};
  }

  // Of the head that has most, or as many as there is room for.
  BS_INLINE int64_t entries() const { return records - groups; }

  // The rest is for one head. Nothing here is checked.
  BS_INLINE const uint32_t* record(uint32_t at) const {
    return words + uint64_t{at} * (2u + members);
  }
  BS_INLINE LineTable::Span span(uint32_t group) const {
    return {record(group)[0], record(group)[1]};
  }
  BS_INLINE uint32_t line(uint32_t group, int member) const { return record(group)[2 + member]; }
  BS_INLINE uint32_t cross(uint32_t entry) const { return record(entry)[0]; }
  BS_INLINE uint32_t flags(uint32_t entry) const { return record(entry)[1]; }
  BS_INLINE uint32_t mask_id(uint32_t entry, int member) const { return record(entry)[2 + member]; }

  BS_INLINE bool is_sound(LineTable::Span span, int64_t crosses) const {
    return span.count <= crosses && int64_t{span.offset} + span.count <= records;
  }

  // The first entry of `span` that lies at `block` or past it.
  BS_INLINE uint32_t lower_bound(LineTable::Span span, uint32_t block) const {
    if (span.count == 0 || cross(span.offset) >= block) return span.offset;
    uint32_t before = span.offset, after = span.offset + span.count;
    if (cross(after - 1) < block) return after;
    while (after - before > 1) {
      const uint32_t middle = before + (after - before) / 2;
      (cross(middle) < block ? before : after) = middle;
    }
    return after;
  }
};

// Which of the "heads" of a GroupTable serves a head of a sequence.
struct TableSharing {
  int64_t heads;    // tables of one sequence
  int64_t sharers;  // adjacent query heads that have the same one
  bool varies_by_sequence;

  BS_INLINE int64_t tables(int64_t sequences) const {
    return (varies_by_sequence ? sequences : 1) * heads;
  }
  BS_INLINE int64_t number(int64_t sequence, int64_t query_head) const {
    return (varies_by_sequence ? sequence : 0) * heads +
           static_cast<uint32_t>(query_head) / static_cast<uint32_t>(sharers);
  }
};

// A group spans this many positions, whatever the block size.
constexpr int kGroupPositions = 64;

}  // namespace blocksparse
