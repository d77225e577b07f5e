#include "kernels/cpu/masks/narrowing.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "kernels/common/core/error.h"
#include "kernels/cpu/attention/tiled/plan.h"
#include "kernels/cpu/attention/tiled/row_groups.h"
#include "kernels/cpu/checks/sequences.h"
#include "kernels/cpu/masks/block_masks.h"
#include "kernels/cpu/masks/hiding_bias.h"
#include "kernels/cpu/masks/merge_rows.h"
#include "kernels/cpu/masks/pack_flags.h"
#include "kernels/cpu/runtime/parallel.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {
namespace {

// Where the group records of some tables lie. A table starts `stride` records after the one before
// it, so they overlap if that is less than `groups`. Each may then use only some of its groups.
struct Spacing {
  int64_t tables;
  int groups, stride;

  int64_t records() const { return (tables - 1) * stride + groups; }
};

// Tables of very different sizes in one GroupTable. The group records of them all come first, and
// then the entries, so a table's offsets reach past the group records of the later ones.
class Draft {
 public:
  Draft(Spacing spacing, int members, int64_t entries, Executor& executor)
      : first_entry_(spacing.records()) {
    const int64_t records = first_entry_ + entries;
    require(records < kSpare, "the mask is too large: its tables need ", records, " records");
    table_ = {executor.scratch<uint32_t>(records * (2 + members)), spacing.tables, spacing.stride,
              spacing.groups, members};
  }

  const GroupTable& table() const { return table_; }

  uint32_t* record(int64_t number, uint32_t at) const {
    return const_cast<uint32_t*>(table_.of_head(number).record(at));
  }
  // The offset, in one table, of the entry that has this place among those of all.
  uint32_t offset(int64_t number, int64_t place) const {
    return first_entry_ - number * table_.records + place;
  }

 private:
  GroupTable table_;
  int64_t first_entry_;
};

Sequence sequence_of_table(const Attention& op, const TableSharing& sharing, int64_t table) {
  return {op, table / sharing.heads, table % sharing.heads * sharing.sharers};
}

// The tables lie as close as they can, with each one's own rows past those of the one before.
Spacing space_rows(const Attention& op) {
  const TableSharing sharing = op.narrowed_sharing();
  Spacing spacing{sharing.tables(op.sequences), 0, 1};
  int last_end = 0;
  for (int64_t table = 0; table < spacing.tables; ++table) {
    const BlockRange rows(sequence_of_table(op, sharing, table).queries, op.block_size());
    if (rows.count() == 0) continue;
    spacing.stride = std::max(spacing.stride, last_end - rows.first);
    spacing.groups = std::max(spacing.groups, last_end = rows.end);
  }
  return spacing;
}

// For tables that only save time: whether they are small, or at least in proportion to q.
bool is_affordable(const Attention& op, Spacing spacing) {
  return spacing.records() <=
         std::max(kFewRecords, kRecordsPerQuery * op.batch * op.q_side.rows * op.q.heads);
}

// A row or a group of a new table, which has room for its entries from `place` on.
struct Task {
  int64_t table;
  int record;
  int64_t place;
};

class Narrowing {
 public:
  Narrowing(const Attention& op, bool rows_are_alike, Spacing spacing, Executor& executor)
      : op_(op),
        executor_(executor),
        bias_(op.scores.biases.dense),
        sharing_(op.narrowed_sharing()),
        tables_(sharing_.tables(op.sequences)),
        rows_are_alike_(rows_are_alike),
        rows_(plan_rows(spacing)) {
    const int size = op.block_size();
    if (op.mask.is_given()) bits_ = executor.scratch<uint8_t>(room_ * size * size / 8);
  }

  // False if the tables stay as they are.
  bool narrow_rows() const {
    const double scores =
        1.0 * room_ * op_.block_size() * std::min(op_.block_size(), op_.q_side.rows);
    const bool reads_all = op_.mask.is_given();  // a bias is mostly judged by one query
    parallel_for(executor_, tasks_.size(),
                 reads_all ? kWorkPerJudgedScore * scores : kWorkPerJudgedBlock * room_, [&] {
                   uint64_t* words =
                       reads_all ? executor_.scratch<uint64_t>(kMaskStretch * op_.block_size())
                                 : nullptr;
                   return [this, words](int64_t task) { narrow_row(tasks_[task], words); };
                 });
    int64_t kept = 0;
    for (const Task& task : tasks_) {
      const uint32_t* first = rows_.record(task.table, task.record);
      kept += first[1];
      if (!rows_are_alike_) continue;
      for (int row = task.record + 1; row < rows_of(task.table).end; ++row)
        std::copy_n(first, 2, rows_.record(task.table, row));
    }
    return reads_all || kept < room_;
  }

  // The groups keep their members. Without a table of them, each row gets a tile of its own.
  GroupTable merge_groups() const {
    if (!op_.has_own_tables) RowGroups{op_};  // which checks the members
    const GroupTable old = op_.row_groups.of_head(0);
    const Spacing spacing{tables_, old.groups, old.groups};
    if (!is_affordable(op_, spacing)) return {};
    std::vector<Task> tasks;
    int64_t room = 0;
    for (int64_t table = 0; table < tables_; ++table) {
      const BlockRange rows = rows_of(table);
      for (int group = 0; group < old.groups; ++group) {
        int64_t entries = 0;
        bool is_read = table == 0;  // for the members of all groups
        for (int m = 0; m < old.members; ++m) {
          entries += span_of(table, rows, old.line(group, m)).count;
          is_read |= rows.contains(old.line(group, m));
        }
        if (is_read) tasks.push_back({table, group, room});
        room += std::min<int64_t>(entries, op_.keys.blocks);
      }
    }
    const Draft groups(spacing, old.members, room, executor_);
    const auto merge = [&](int64_t number) {
      const auto [table, group, place] = tasks[number];
      const BlockRange rows = rows_of(table);
      uint32_t* record = groups.record(table, group);
      LineTable::Span spans[kGroupPositions / 8];
      for (int m = 0; m < old.members; ++m)
        spans[m] = span_of(table, rows, record[2 + m] = old.line(group, m));
      record[0] = groups.offset(table, place);
      record[1] = merge_rows(rows_.table().of_head(table), spans, old.members,
                             groups.record(table, record[0]));
    };
    parallel_for(executor_, tasks.size(), kWorkPerMergedEntry * room, [&] { return merge; });
    return groups.table();
  }

  void put_into(Attention& op) const {
    op.rows = rows_.table();
    op.sharing = sharing_;
    op.has_own_tables = true;
    if (!op.mask.is_given()) return;
    op.masks = {bits_, room_, op.block_size()};
    op.selection.choosers = nullptr;
  }

 private:
  Sequence sequence_of(int64_t table) const { return sequence_of_table(op_, sharing_, table); }
  BlockRange rows_of(int64_t table) const { return {sequence_of(table).queries, op_.block_size()}; }

  // In the new table, which has only these `rows`.
  LineTable::Span span_of(int64_t table, BlockRange rows, uint32_t row) const {
    return rows.contains(row) ? rows_.table().of_head(table).span(row) : LineTable::Span{};
  }

  // Where the rows are alike, one stands for them all, with a query in each position.
  Extent queries_of(const Sequence& sequence, int row) const {
    const int size = op_.block_size();
    return rows_are_alike_ ? Extent{row * size, size, 0}
                           : sequence.queries.within(row * size, size);
  }

  // The entries of the old table in which a query of the row may see a key.
  LineTable::Span candidates(const Sequence& sequence, int row) const {
    const int end = (rows_are_alike_ ? sequence.queries : queries_of(sequence, row)).end();
    const BlockRange keys(sequence.keys_for_queries_below(end), op_.block_size());
    const GroupTable old = sequence.table(op_.rows);
    const uint32_t first = old.lower_bound(old.span(row), keys.first);
    return {first, old.lower_bound(old.span(row), keys.end) - first};
  }

  Draft plan_rows(Spacing spacing) {
    for (int64_t table = 0; table < tables_; ++table) {
      const Sequence sequence = sequence_of(table);
      const BlockRange rows = rows_of(table);
      for (int row = rows.first; row < rows.end; ++row) {
        tasks_.push_back({table, row, room_});
        room_ += candidates(sequence, row).count;
        if (rows_are_alike_) break;
      }
    }
    return {spacing, 1, room_, executor_};
  }

  // Where the keys of a block lie in a row of the mask or the bias, and where in the block.
  struct Part {
    int column, count, shift;
  };
  using Parts = std::array<Part, kMaskStretch>;

  Parts parts_of(const Sequence& sequence, LineTable::Span entries) const {
    const GroupTable old = sequence.table(op_.rows);
    Parts parts;
    for (uint32_t n = 0; n < entries.count; ++n) {
      const int start = old.cross(entries.offset + n) * op_.block_size();
      const Extent keys = sequence.keys.within(start, op_.block_size());
      parts[n] = {keys.row_of(keys.first), keys.count, keys.first - start};
    }
    return parts;
  }

  // Fills words[n * block_size + query's place] for `entries`.
  void read_mask(const Sequence& sequence, const Extent& queries, LineTable::Span entries,
                 uint64_t* words) const {
    const Parts parts = parts_of(sequence, entries);
    const int size = op_.block_size();
    for (int query = queries.first; query < queries.end(); ++query) {
      const auto* row = static_cast<const uint8_t*>(
          op_.mask.row(sequence.sample, sequence.head, queries.row_of(query)).data);
      uint64_t* word = words + (query & (size - 1));
      for (uint32_t n = 0; n < entries.count; ++n, word += size) {
        const auto [column, count, shift] = parts[n];
        *word =
            count == 64 ? pack_flags(row + column, 64) : pack_flags(row + column, count) << shift;
      }
    }
  }

  // A bit for each of `entries` that the bias hides.
  uint64_t hidden_by_bias(const Sequence& sequence, const Extent& queries,
                          LineTable::Span entries) const {
    const Parts parts = parts_of(sequence, entries);
    const int end = bias_.row_stride == 0 ? queries.first + 1 : queries.end();
    uint64_t hidden = first_bits(entries.count);
    for (int query = queries.first; query < end && hidden != 0; ++query) {
      const Elements row = bias_.row(sequence.sample, sequence.head, queries.row_of(query));
      for (uint32_t n = 0; n < entries.count; ++n) {
        if (hidden >> n & 1 && !is_all_hiding(row + parts[n].column, parts[n].count))
          hidden ^= uint64_t{1} << n;
      }
    }
    return hidden;
  }

  void narrow_row(const Task& task, uint64_t* words) const {
    const Sequence sequence = sequence_of(task.table);
    const GroupTable old = sequence.table(op_.rows);
    const BlockMasks old_masks(sequence);
    const Extent queries = queries_of(sequence, task.record);
    const auto [first, count] = candidates(sequence, task.record);
    const int size = op_.block_size(), first_place = queries.first & (size - 1);
    uint32_t* record = rows_.record(task.table, task.record);
    record[0] = rows_.offset(task.table, task.place);
    record[1] = 0;
    uint32_t next_id = task.place + 1;
    uint64_t hidden = 0;
    static_assert(kMaskStretch <= 8 * sizeof hidden);

    for (uint32_t n = 0; n < count; ++n) {
      if (n % kMaskStretch == 0) {
        const LineTable::Span stretch{first + n, std::min(kMaskStretch, count - n)};
        if (op_.mask.is_given()) read_mask(sequence, queries, stretch, words);
        if (bias_.is_given()) hidden = hidden_by_bias(sequence, queries, stretch);
      }
      if (hidden >> n % kMaskStretch & 1) continue;
      const uint32_t block = old.cross(first + n);
      const Extent keys = sequence.keys.within(block * size, size);
      uint32_t id = old.mask_id(first + n, 0);
      if (op_.mask.is_given()) {
        uint64_t* own = words + n % kMaskStretch * size + first_place;
        for (int r = 0; id != kFullBlock && r < queries.count; ++r)
          own[r] &= old_masks.stored_word(id, queries.first + r);
        uint64_t some = 0, every = ~uint64_t{0};
        for (int r = 0; r < queries.count; ++r) some |= own[r], every &= own[r];
        const uint64_t present = first_bits(keys.count) << (keys.first & (size - 1));
        if (some == 0) continue;
        id = every == present ? kFullBlock : next_id++;
        if (id != kFullBlock) store_bits(id, queries, own);
      }
      uint32_t* entry = rows_.record(task.table, record[0] + record[1]++);
      entry[0] = block;
      entry[1] = 1;
      entry[2] = id;
    }
  }

  void store_bits(uint32_t id, const Extent& queries, const uint64_t* words) const {
    const int size = op_.block_size();
    auto* to = const_cast<uint8_t*>(MaskBits{bits_, room_, size}.byte(id, queries.first, 0));
    if (size == 64) return void(std::memcpy(to, words, queries.count * sizeof *words));
    for (int r = 0; r < queries.count; ++r) std::memcpy(to + r * size / 8, words + r, size / 8);
  }

  const Attention& op_;
  Executor& executor_;
  const DenseBias& bias_;
  const TableSharing sharing_;
  const int64_t tables_;
  const bool rows_are_alike_;
  std::vector<Task> tasks_;
  int64_t room_ = 0;  // for so many entries, and for as many masks
  const Draft rows_;
  uint8_t* bits_ = nullptr;
};

void narrow_once(Attention& op, bool rows_are_alike, bool wants_groups, Executor& executor) {
  const Spacing spacing = space_rows(op);
  if (!op.mask.is_given() && op.is_packed() && !is_affordable(op, spacing)) return;
  const Narrowing narrowing(op, rows_are_alike, spacing, executor);
  if (!narrowing.narrow_rows()) return;
  op.row_groups =
      wants_groups && op.row_groups.members > 1 ? narrowing.merge_groups() : GroupTable{};
  narrowing.put_into(op);
}

}  // namespace

// The mask goes first and alone, so that a bias for each head or sample does not repeat its bits.
void narrow_tables(Attention& op, bool wants_groups, Executor& executor) {
  check_sequences(op);
  const DenseBias mask = op.mask, bias = std::exchange(op.scores.biases.dense, {});
  const bool are_alike = op.selection.is_all && mask.row_stride == 0;
  if (mask.is_given()) narrow_once(op, are_alike, wants_groups, executor);
  op.mask = {};
  op.scores.biases.dense = bias;
  if (bias.is_given()) narrow_once(op, are_alike && bias.row_stride == 0, wants_groups, executor);
  op.mask = mask;
}

}  // namespace blocksparse::cpu
