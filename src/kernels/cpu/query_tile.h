// Up to 64 queries of one head, from rows of the layout that share most of their key blocks.
#pragma once

#include "kernels/common/sequence.h"
#include "kernels/cpu/microkernels.h"
#include "kernels/cpu/tile_plan.h"

namespace blocksparse::cpu {

// The tile has a slot for each query. Each member's slots start a block size after the last one's.
struct QueryTile {
  // A row of the layout that has some of the sequence's queries.
  struct Member {
    Extent queries;
    int slot;      // of its first query
    int in_group;  // its number in `table`
  };

  Sequence sequence;
  GroupTable table;
  LineTable::Span entries;  // as far as the keys reach
  Member members[kGroupPositions / 8];
  int member_count = 0;
  int slots = 0;              // up to the last one that has a query
  bool is_contiguous = true;  // the queries are adjacent rows, and leave no slot empty

  QueryTile(const Sequence& sequence, const TilePlan& plan, int64_t number);

  const Member* begin() const { return members; }
  const Member* end() const { return members + member_count; }

  // In proportion to its time, roughly.
  int64_t cost() const { return (int64_t{entries.count} + 1) * member_count; }

  // For a contiguous tile.
  Extent all() const { return {members[0].queries.first, slots, sequence.queries.origin}; }

  Patch patch(const Dense& dense, const Extent& queries) const {
    const Rows rows = sequence.query_rows(dense);
    return {rows.at(queries.row_of(queries.first)), rows.stride(), queries.count, rows.size};
  }

  // Calls visit(first slot, queries) for runs of adjacent rows that cover the tile.
  template <class Visit>
  void for_each_run(Visit visit) const {
    if (is_contiguous) return visit(0, all());
    for (const Member& member : *this) visit(member.slot, member.queries);
  }

  // Calls visit(slot, index into the lse).
  template <class Visit>
  void for_each_query(Visit visit) const {
    for_each_run([&](int slot, const Extent& queries) {
      for (int r = 0; r < queries.count; ++r)
        visit(slot + r, sequence.lse_index(queries.row_of(queries.first + r)));
    });
  }

  template <class Visit>
  void for_each_block(Visit visit) const {
    for (int64_t n = 0; n < entries.count; ++n) visit(table.cross(entries.offset + n));
  }
};

}  // namespace blocksparse::cpu
