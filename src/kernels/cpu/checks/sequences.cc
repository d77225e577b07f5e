#include "kernels/cpu/checks/sequences.h"

#include <algorithm>

#include "kernels/common/attention/place_checks.h"
#include "kernels/common/attention/sequence.h"
#include "kernels/common/core/error.h"
#include "kernels/cpu/selection/table_sharing.h"

namespace blocksparse::cpu {
namespace {

// For the heads that have their own tables.
double check_sequence(const Attention& op, int64_t index) {
  const int size = op.block_size();
  double blocks = 0;
  for (int64_t head = 0; head < op.q.heads; head += heads_per_table(op)) {
    const Sequence sequence(op, index, head);
    const Extent queries = sequence.queries;
    for (int row = queries.first / size; queries.count > 0 && row * size < queries.end(); ++row) {
      blocks += op.has_own_tables ? sequence.table(op.rows).span(row).count
                                  : check_record(op, op.rows, "rows", head, row);
    }
  }
  return blocks;
}

}  // namespace

void check_places(const Attention& op) {
  require(0 <= op.tolerance() && op.tolerance() < 1,
          "tolerance must be at least 0 and below 1, got ", op.tolerance());
  const bool has_layout = !op.selection.is_given;
  check_side(op.q_side, op.sequences, {false, has_layout, op.has_k_offset()});
  check_side(op.k_side, op.sequences, {true, has_layout, op.has_k_offset()});
  if (op.is_paged()) check_pages(op.pages, op.k_side.lengths, op.sequences);
}

int64_t check_record(const Attention& op, const GroupTable& of_all_heads, const char* name,
                     int64_t head, int64_t record) {
  const GroupTable table = of_all_heads.of_head(head);
  const LineTable::Span span = table.span(record);
  require(table.is_sound(span, op.keys.blocks), name, "[", head, ", ", record,
          "] must point into the table, got the offset ", span.offset, " and the count ",
          span.count);
  for (int64_t at = span.offset, least = 0; at < int64_t{span.offset} + span.count; ++at) {
    const int64_t cross = table.cross(at);
    // A lone member has each of the entries, whatever their flags say.
    uint32_t id = table.members == 1 ? table.mask_id(at, 0) : kFullBlock;
    for (int member = 0; table.members > 1 && member < table.members; ++member) {
      if (table.flags(at) >> member & 1) id = std::max(id, table.mask_id(at, member));
    }
    require(least <= cross && cross < op.keys.blocks && id <= op.masks.count, name, "[", head, ", ",
            at, "] must have a key block from ", least, " to ", op.keys.blocks - 1,
            table.members == 1 ? " and a mask id up to " : " and mask ids up to ", op.masks.count,
            ", got ", cross, " and ", id);
    least = cross + 1;
  }
  return span.count;
}

double check_sequences(const Attention& op) {
  check_places(op);
  const bool are_alike = sequences_are_alike(op);
  double blocks = 0;
  for (int64_t index = 0; index < (are_alike ? 1 : op.sequences); ++index)
    blocks += check_sequence(op, index);
  return blocks * (are_alike ? op.sequences : 1) * heads_per_table(op);
}

}  // namespace blocksparse::cpu
