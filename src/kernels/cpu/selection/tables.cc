#include "kernels/cpu/selection/tables.h"

#include <algorithm>
#include <optional>

#include "kernels/common/attention/packing.h"
#include "kernels/common/core/error.h"
#include "kernels/cpu/masks/merge_rows.h"
#include "kernels/cpu/runtime/parallel.h"

namespace blocksparse::cpu {
namespace {

// A choice is a block, and below it the place in its row of the query that made it.
constexpr int kQueryBits = 6;
static_assert(kMostBlockSize == 1 << kQueryBits);

// The rows of ids that serve one block of queries.
int choosers_per_row(const Attention& op) {
  return op.selection.is_per_query ? std::min(op.block_size(), op.q.axis.length) : 1;
}

// A table in which each group has `room` records for its entries.
struct Draft {
  GroupTable table;
  int64_t room;

  Draft(const Attention& op, int members, Executor& executor) {
    const int groups = ceil_div(op.queries.blocks, members);
    room = std::min<int64_t>(op.selection.count * choosers_per_row(op) * members, op.keys.blocks);
    const int64_t tables = op.sharing.tables(op.sequences), records = groups * (1 + room);
    table = {executor.scratch<uint32_t>(tables * records * (2 + members)), tables, records, groups,
             members};
  }

  uint32_t first_entry(int group) const { return table.groups + group * room; }
  uint32_t* record(int64_t number, uint32_t at) const {
    return const_cast<uint32_t*>(table.of_head(number).record(at));
  }
};

// A task makes some adjacent rows of one table, and their group.
class Worker {
 public:
  Worker(const Attention& op, const Draft& rows, const Draft* groups, uint64_t* choosers,
         Executor& executor)
      : op_(op),
        rows_(rows),
        groups_(groups),
        choosers_(choosers),
        choices_(executor.scratch<uint32_t>(op.selection.count * choosers_per_row(op))) {}

  void operator()(int64_t task) const {
    const GroupTable& tasks = (groups_ ? *groups_ : rows_).table;
    const int64_t table = task / tasks.groups;
    const int group = task % tasks.groups, first = group * tasks.members;
    const int end = std::min(first + tasks.members, op_.queries.blocks);
    for (int row = first; row < end; ++row) make_row(table, row);
    if (groups_) make_group(table, group, first, end);
  }

 private:
  // The position among the keys' up to which a query may see.
  int last_key(const Placement& placement, int query) const {
    const int last = placement.keys.end() - 1;
    return op_.selection.is_causal ? std::min(last, query + placement.q_shift - placement.k_shift)
                                   : last;
  }

  // Lists the choices through which a query sees a key, from `end` on. Returns where they end.
  uint32_t* list_choices(int64_t table, const Placement& placement, const Extent& queries,
                         uint32_t* end) const {
    const Selection& selection = op_.selection;
    const int size = op_.block_size(), step = selection.is_per_query ? 1 : queries.count;
    const uint32_t dropped = placement.k_shift / size, least = placement.keys.first / size;
    for (int query = queries.first; query < queries.end(); query += step) {
      const int last = last_key(placement, query + step - 1);
      if (last < placement.keys.first) continue;
      const uint32_t most = last / size, place = query & (size - 1);
      const uint32_t* ids = selection.ids + selection.index(table / selection.heads,
                                                            query / selection.queries_per_row,
                                                            table % selection.heads);
      for (int64_t n = 0, count = selection.count; n < count; ++n) {
        const uint32_t block = ids[n] - dropped;
        *end = block << kQueryBits | place;
        end += block - least <= most - least;
      }
    }
    return end;
  }

  // Packed sequences may share the row. It then has the blocks of them all.
  void make_row(int64_t table, int row) const {
    const int size = op_.block_size();
    uint64_t everyone = 0;
    uint32_t* end = choices_;
    for (int query = row * size; query < (row + 1) * size;) {
      const int64_t sequence = sequence_of_query(op_, table / op_.selection.heads, query);
      if (sequence == op_.sequences) break;
      const Placement placement = op_.placement(sequence);
      const Extent queries = placement.queries.within(query, (row + 1) * size - query);
      if (queries.count == 0) break;
      everyone |= first_bits(queries.count) << (queries.first & (size - 1));
      end = list_choices(table, placement, queries, end);
      query = queries.end();
    }
    if (!std::is_sorted(choices_, end)) std::sort(choices_, end);
    const uint32_t first = rows_.first_entry(row);
    uint32_t at = first, *entry = rows_.record(table, first);
    for (const uint32_t* choice = choices_; choice != end; ++at, entry += 3) {
      const uint32_t block = *choice >> kQueryBits;
      uint64_t choosers = 0;
      for (; choice != end && *choice >> kQueryBits == block; ++choice)
        choosers |= uint64_t{1} << *choice % kMostBlockSize;
      const uint32_t id = table * rows_.table.records + at;
      if (choosers_) choosers_[id] = choosers;
      entry[0] = block;
      entry[1] = 1;
      entry[2] = choosers_ && choosers != everyone ? id : kFullBlock;
    }
    uint32_t* record = rows_.record(table, row);
    record[0] = first;
    record[1] = at - first;
    record[2] = row;
  }

  // Merges the rows from `first` to `end`.
  void make_group(int64_t table, int group, int first, int end) const {
    const GroupTable rows = rows_.table.of_head(table);
    const int members = groups_->table.members;
    uint32_t* record = groups_->record(table, group);
    LineTable::Span left[kGroupPositions / 8];
    for (int m = 0; m < members; ++m) {
      left[m] = first + m < end ? rows.span(first + m) : LineTable::Span{};
      record[2 + m] = first + m < end ? first + m : kSpare;
    }
    record[0] = groups_->first_entry(group);
    record[1] = merge_rows(rows, left, members, groups_->record(table, record[0]));
  }

  const Attention& op_;
  const Draft& rows_;
  const Draft* groups_;
  uint64_t* choosers_;  // [tables, records of `rows`], under per_query
  uint32_t* choices_;
};

}  // namespace

void make_selection_tables(Attention& op, bool wants_groups, Executor& executor) {
  const Selection& selection = op.selection;
  const int members = kGroupPositions / op.block_size();
  const Draft rows(op, 1, executor);
  std::optional<Draft> groups;
  if (wants_groups && members > 1 && op.queries.blocks > 1) groups.emplace(op, members, executor);
  const int64_t tables = rows.table.heads;
  require(tables * rows.table.records < kSpare, "the selection is too large: its tables need ",
          tables * rows.table.records, " records");
  uint64_t* choosers =
      selection.is_per_query ? executor.scratch<uint64_t>(tables * rows.table.records) : nullptr;

  parallel_for(executor, tables * (groups ? *groups : rows).table.groups,
               kWorkPerSelectedId * tables * selection.rows * selection.count,
               [&] { return Worker(op, rows, groups ? &*groups : nullptr, choosers, executor); });
  op.rows = rows.table;
  if (groups) op.row_groups = groups->table;
  op.selection.choosers = choosers;
  op.has_own_tables = true;
}

}  // namespace blocksparse::cpu
