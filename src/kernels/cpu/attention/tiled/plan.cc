#include "kernels/cpu/attention/tiled/plan.h"

#include <algorithm>
#include <optional>

#include "kernels/cpu/attention/tiled/row_groups.h"
#include "kernels/cpu/selection/table_sharing.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {
namespace {

constexpr int kAlone = -1;

// The mean over the heads.
double entries_of(const GroupTable& table, uint32_t record) {
  double total = 0;
  for (int64_t head = 0; head < table.heads; ++head)
    total += table.of_head(head).span(record).count;
  return total / table.heads;
}

// The first of a group's members within `rows` if those are to share a tile, else kAlone.
int first_of_shared_tile(const Attention& op, int64_t sequence, uint32_t group, BlockRange rows) {
  const GroupTable own_rows = tables_of(op, op.rows, sequence);
  const GroupTable own_groups = tables_of(op, op.row_groups, sequence);
  int first = rows.end, members = 0;
  double own_entries = 0;
  for (int member = 0; member < op.row_groups.members; ++member) {
    const int64_t row = op.row_groups.of_head(0).line(group, member);
    if (row < rows.first || row >= rows.end) continue;
    first = std::min<int>(first, row);
    ++members;
    own_entries += entries_of(own_rows, row);
  }
  const double least = std::max(kLeastOverlap * members, kLeastSharers);
  return own_entries >= least * entries_of(own_groups, group) ? first : kAlone;
}

}  // namespace

TilePlan::TilePlan(const Attention& op) : segments_(op), starts_{0} {
  std::optional<RowGroups> groups;
  for (int64_t sequence = 0; sequence < op.sequences; ++sequence) {
    const BlockRange rows(op.placement(sequence).queries, op.block_size());
    const bool may_group = op.row_groups.members > 1 && rows.count() > 1 &&
                           rows.count() * kLayoutRowsPerRow >= op.queries.blocks;
    if (may_group && !groups) groups.emplace(op);
    for (int row = rows.first; row < rows.end; ++row) {
      const int leader =
          may_group ? first_of_shared_tile(op, sequence, groups->group_of(row), rows) : kAlone;
      if (leader == kAlone) {
        sources_.push_back({static_cast<uint32_t>(row), false});
      } else if (leader == row) {
        groups->check(groups->group_of(row));
        sources_.push_back({groups->group_of(row), true});
      }
    }
    rows_ += rows.count();
    starts_.push_back(sources_.size());
  }
}

int widest_row(const Attention& op) {
  const int64_t sequences =
      sequences_are_alike(op) ? std::min<int64_t>(op.sequences, 1) : op.sequences;
  uint32_t widest = 1;
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    const BlockRange rows(op.placement(sequence).queries, op.block_size());
    const GroupTable tables = tables_of(op, op.rows, sequence);
    for (int64_t head = 0; head < tables.heads; ++head) {
      const GroupTable table = tables.of_head(head);
      for (int row = rows.first; row < rows.end; ++row) {
        const auto [first, count] = table.span(row);
        if (count > 0)
          widest = std::max(widest, table.cross(first + count - 1) - table.cross(first) + 1);
      }
    }
  }
  return widest;
}

int most_key_blocks(const Attention& op) {
  int most = 0;
  for (int64_t sequence = 0; sequence < op.sequences; ++sequence)
    most = std::max(most, BlockRange(op.placement(sequence).keys, op.block_size()).count());
  return most;
}

}  // namespace blocksparse::cpu
