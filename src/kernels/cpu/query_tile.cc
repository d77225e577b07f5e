#include "kernels/cpu/query_tile.h"

namespace blocksparse::cpu {

QueryTile::QueryTile(const Sequence& sequence, const TilePlan& plan, int64_t number)
    : sequence(sequence) {
  const Attention& op = sequence.op();
  const int size = op.block_size();
  const TilePlan::Source source = plan.source(sequence.index, number);
  table = sequence.table(source.is_group ? op.row_groups : op.rows);
  for (int m = 0; m < table.members; ++m) {
    const uint32_t row = source.is_group ? table.line(source.record, m) : source.record;
    if (row == kSpare) continue;
    const Extent queries = sequence.queries.within(row * size, size);
    if (queries.count == 0) continue;
    const int slot = member_count * size;
    members[member_count++] = {queries, slot, m};
    is_contiguous &= slot == slots && queries.first == members[0].queries.first + slot;
    slots = slot + queries.count;
  }
  const BlockRange keys(sequence.keys, size);
  entries.offset = table.lower_bound(table.span(source.record), keys.first);
  entries.count = table.lower_bound(table.span(source.record), keys.end) - entries.offset;
}

}  // namespace blocksparse::cpu
