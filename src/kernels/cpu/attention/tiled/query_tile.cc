#include "kernels/cpu/attention/tiled/query_tile.h"

namespace blocksparse::cpu {

QueryTile::QueryTile(const Sequence& sequence, const TilePlan& plan, int64_t number)
    : sequence(sequence), is_contiguous(!sequence.op().is_reordered()), segments(&plan.segments()) {
  const Attention& op = sequence.op();
  const int size = op.block_size();
  const TilePlan::Source source = plan.source(sequence.index, number);
  table = sequence.table(source.is_group ? op.row_groups : op.rows);
  for (int m = 0; m < table.members; ++m) {
    const uint32_t row = source.is_group ? table.line(source.record, m) : source.record;
    if (row == kSpare) continue;
    Extent queries = sequence.queries.within(row * size, size);
    const uint64_t own =
        op.is_reordered() ? Slots::of_queries(op, queries.first).filled : first_bits(queries.count);
    if (own == 0) continue;
    queries.count = 64 - __builtin_clzll(own);
    const int lane = member_count * size;
    filled |= own << lane;
    members[member_count++] = {queries, lane, m};
    if (const uint32_t* tokens = tokens_of(members[member_count - 1])) {
      std::copy_n(tokens, queries.count, numbers_ + lane);
    } else {
      count_up(numbers_ + lane, queries.count, queries.row_of(queries.first));
    }
    is_contiguous &= lane == lane_count && queries.first == members[0].queries.first + lane;
    lane_count = lane + queries.count;
    if (segments->are_known()) reach.add(segments->of_row(sequence.index, row));
  }
  // A causal rule comes only with members that ascend.
  const int end = member_count == 0 ? 0 : members[member_count - 1].queries.end();
  BlockRange keys(sequence.keys_for_queries_below(end), size);
  if (segments->are_known()) {
    keys.first = clamp(reach.first_block, keys.first, keys.end);
    keys.end = clamp(reach.end_block, keys.first, keys.end);
  }
  entries.offset = table.lower_bound(table.span(source.record), keys.first);
  entries.count = table.lower_bound(table.span(source.record), keys.end) - entries.offset;
  if (member_count == 0) entries.count = 0;
}

}  // namespace blocksparse::cpu
