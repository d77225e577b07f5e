// Up to 64 queries of one head, from rows of the layout that share most of their key blocks.
#pragma once

#include <algorithm>

#include "kernels/common/attention/sequence.h"
#include "kernels/cpu/attention/tiled/plan.h"
#include "kernels/cpu/attention/tiled/slots.h"
#include "kernels/cpu/micro/microkernels.h"

namespace blocksparse::cpu {

// The tile has a lane for each query. Each member's lanes start a block size after the last one's.
struct QueryTile {
  // A row of the layout that has some of the sequence's queries.
  struct Member {
    Extent queries;  // positions; in a reordered layout, up to the last one that has a query
    int lane;        // of its first query
    int in_group;    // its number in `table`
  };

  Sequence sequence;
  GroupTable table;
  LineTable::Span entries;  // as far as the keys reach
  Member members[kGroupPositions / 8];
  int member_count = 0;
  int lane_count = 0;   // up to the last one that has a query
  uint64_t filled = 0;  // a bit for each lane that has one. A reordered tile may have none.
  bool is_contiguous;   // the queries are adjacent rows, and leave no lane empty
  const Segments* segments;
  SegmentReach reach;  // of all members, if the segments are known

  QueryTile(const Sequence& sequence, const TilePlan& plan, int64_t number);

  const Member* begin() const { return members; }
  const Member* end() const { return members + member_count; }

  // Whether it has few queries and small blocks, and so little work for each block.
  bool is_narrow() const {
    return lane_count <= 2 * kUnit && sequence.op().block_size() <= 2 * kUnit;
  }

  // In proportion to its time, roughly.
  int64_t cost() const { return (int64_t{entries.count} + 1) * std::max(member_count, 1); }

  // How much of a key block is in the segment of each query.
  Share share_of(int block) const {
    if (!sequence.has_segments()) return Share::kAll;
    return segments->are_known() ? reach.share(segments->of_keys(sequence.index, block))
                                 : Share::kPart;
  }

  // A bit for each of a member's positions that has a query.
  uint64_t filled_of(const Member& member) const {
    return filled >> member.lane & first_bits(member.queries.count);
  }
  // The token of each of a member's positions, or null in the plain order.
  const uint32_t* tokens_of(const Member& member) const {
    const Attention& op = sequence.op();
    return op.is_reordered() ? op.q_order.tokens + member.queries.first : nullptr;
  }

  // For a lane that is filled.
  int row_of(int lane) const { return numbers_[lane]; }

  // Its rows of a tensor. The tile must outlive the patch.
  Patch patch(const Dense& dense) const {
    const Rows rows = sequence.query_rows(dense);
    if (is_contiguous) return {rows.at(numbers_[0]), rows.stride(), lane_count, rows.size};
    return {rows.first,
            rows.stride(),
            lane_count,
            rows.size,
            numbers_,
            filled,
            is_streamed(sequence.op(), dense)};
  }

  // Calls visit(lane, index into the lse).
  template <class Visit>
  void for_each_query(Visit visit) const {
    const int64_t first = sequence.lse_index(0), heads = sequence.op().q.heads;
    for_each_bit(filled, [&](int lane) { visit(lane, first + numbers_[lane] * heads); });
  }

  template <class Visit>
  void for_each_block(Visit visit) const {
    for (int64_t n = 0; n < entries.count; ++n) visit(table.cross(entries.offset + n));
  }

 private:
  uint32_t numbers_[kGroupPositions] = {};  // the row of each lane that is filled
};

}  // namespace blocksparse::cpu
