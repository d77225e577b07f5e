#include "kernels/cpu/attention/tiled/row_groups.h"

#include <algorithm>

#include "kernels/common/core/error.h"
#include "kernels/cpu/checks/sequences.h"

namespace blocksparse::cpu {

RowGroups::RowGroups(const Attention& op)
    : op_(op),
      group_of_row_(op.queries.blocks, kSpare),
      is_checked_(op.row_groups.groups, op.has_own_tables) {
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
    check_record(op_, op_.row_groups, "row_groups", head, group);
  }
  is_checked_[group] = true;
}

}  // namespace blocksparse::cpu
