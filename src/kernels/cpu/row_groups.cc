#include "kernels/cpu/row_groups.h"

#include <algorithm>

#include "kernels/common/error.h"

namespace blocksparse::cpu {

RowGroups::RowGroups(const Attention& op)
    : op_(op), group_of_row_(op.queries.blocks, kSpare), is_checked_(op.row_groups.groups) {
  const GroupTable table = op.row_groups.of_head(0);
  for (int group = 0; group < table.groups; ++group) {
    for (int member = 0; member < table.members; ++member) {
      const uint32_t row = table.line(group, member);
      if (row == kSpare) continue;
      require(row < group_of_row_.size() && group_of_row_[row] == kSpare, "row_groups[0, ", group,
              "] must have rows below ", op.queries.blocks, " that no other member has, got ", row);
      group_of_row_[row] = group;
    }
  }
  const auto missing = std::find(group_of_row_.begin(), group_of_row_.end(), kSpare);
  require(missing == group_of_row_.end(), "row_groups must have each row of the layout, but lacks ",
          missing - group_of_row_.begin());
}

void RowGroups::check(uint32_t group) {
  if (is_checked_[group]) return;
  const GroupTable first = op_.row_groups.of_head(0);
  for (int64_t head = 0; head < op_.row_groups.heads; ++head) {
    const GroupTable table = op_.row_groups.of_head(head);
    for (int member = 0; member < table.members; ++member) {
      require(table.line(group, member) == first.line(group, member), "row_groups[", head, ", ",
              group, "] must have the row ", first.line(group, member), " as in head 0, got ",
              table.line(group, member));
    }
    check_entries(head, group);
  }
  is_checked_[group] = true;
}

void RowGroups::check_entries(int64_t head, uint32_t group) const {
  const GroupTable table = op_.row_groups.of_head(head);
  const LineTable::Span span = table.span(group);
  require(table.is_sound(span, op_.keys.blocks), "row_groups[", head, ", ", group,
          "] must point into the table, got the offset ", span.offset, " and the count ",
          span.count);
  for (int64_t at = span.offset, least = 0; at < int64_t{span.offset} + span.count; ++at) {
    const int64_t cross = table.cross(at);
    uint32_t id = kFullBlock;
    for (int member = 0; member < table.members; ++member) {
      if (table.flags(at) >> member & 1) id = std::max(id, table.mask_id(at, member));
    }
    require(least <= cross && cross < op_.keys.blocks && id <= op_.masks.count, "row_groups[", head,
            ", ", at, "] must have a key block from ", least, " to ", op_.keys.blocks - 1,
            " and mask ids up to ", op_.masks.count, ", got ", cross, " and ", id);
    least = cross + 1;
  }
}

}  // namespace blocksparse::cpu
