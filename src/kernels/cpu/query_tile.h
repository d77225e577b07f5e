// Up to 64 queries of one head, from rows of the layout that share most of their key blocks.
#pragma once

#include <algorithm>

#include "kernels/common/sequence.h"
#include "kernels/cpu/microkernels.h"
#include "kernels/cpu/slots.h"
#include "kernels/cpu/tile_plan.h"

namespace blocksparse::cpu {

// The tile has a slot for each query. Each member's slots start a block size after the last one's.
struct QueryTile {
  // A row of the layout that has some of the sequence's queries.
  struct Member {
    Extent queries;  // positions; in a reordered layout, up to the last one that has a query
    int slot;        // of its first query
    int in_group;    // its number in `table`
  };

  Sequence sequence;
  GroupTable table;
  LineTable::Span entries;  // as far as the keys reach
  Member members[kGroupPositions / 8];
  int member_count = 0;
  int slots = 0;        // up to the last one that has a query
  uint64_t filled = 0;  // a bit for each slot that has one. A reordered tile may have none.
  bool is_contiguous;   // the queries are adjacent rows, and leave no slot empty

  QueryTile(const Sequence& sequence, const TilePlan& plan, int64_t number);

  const Member* begin() const { return members; }
  const Member* end() const { return members + member_count; }

  // In proportion to its time, roughly.
  int64_t cost() const { return (int64_t{entries.count} + 1) * std::max(member_count, 1); }

  // A bit for each of a member's positions that has a query.
  uint64_t filled_of(const Member& member) const {
    return filled >> member.slot & first_bits(member.queries.count);
  }
  // The token of each of a member's positions, or null in the plain order.
  const uint32_t* tokens_of(const Member& member) const {
    const Attention& op = sequence.op();
    return op.is_reordered() ? op.q_order.tokens + member.queries.first : nullptr;
  }

  // For a contiguous tile.
  Extent all() const { return {members[0].queries.first, slots, sequence.queries.origin}; }

  Patch patch(const Dense& dense, const Extent& queries) const {
    const Rows rows = sequence.query_rows(dense);
    return {rows.at(queries.row_of(queries.first)), rows.stride(), queries.count, rows.size};
  }

  // Calls visit(first slot, queries) for runs of adjacent rows that cover the tile. In a reordered
  // layout, their positions are their tokens.
  template <class Visit>
  void for_each_run(Visit visit) const {
    if (is_contiguous) return visit(0, all());
    for (const Member& member : *this) {
      if (const uint32_t* tokens = tokens_of(member)) {
        for_each_token_run(tokens, filled_of(member),
                           [&](int slot, const Extent& run) { visit(member.slot + slot, run); });
      } else {
        visit(member.slot, member.queries);
      }
    }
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
