#include "kernels/cuda/selection/tables.h"

#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/partial_sums.h"
#include "kernels/cuda/selection/choices.h"
#include "kernels/cuda/selection/group_listing.h"

namespace blocksparse::cuda {
namespace {

// In all these kernels, a task's sample is the number of its table.

BS_DEVICE uint32_t first_query_of(const Attention& op, Choice choice) {
  return choice.row * op.selection.queries_per_row;
}

// Which queries of their member the row of a choice stands for.
BS_DEVICE uint32_t pattern_of(const Attention& op, Choice choice) {
  return op.queries.block_size == op.selection.queries_per_row ? kAllQueries : 1u << choice.row % 8;
}

// A thread writes one query's row of one mask.
template <bool kIsPacked>
struct MaskKernel {
  static constexpr int kThreads = 128, kResident = 8, kEach = diagonal_masks(kIsPacked);

  Attention op;
  bool is_of_patterns;

  BS_INLINE int64_t rows() const {
    return (is_of_patterns ? kPatterns - 1 : kEach * op.q.axis.blocks) * op.keys.block_size;
  }

  BS_DEVICE void write(uint32_t id, int query, uint64_t word) const {
    auto* bytes = const_cast<uint8_t*>(op.masks.byte(id, query, 0));
    for (int n = 0; n < op.masks.block_size / 8; ++n)
      store_global<uint8_t>(bytes + n, word >> 8 * n);
  }

  BS_DEVICE void operator()(HeadTask task) const {
    const int at = task.part * kThreads + thread_index();
    if (at >= rows()) return;
    if (is_of_patterns) {
      const uint32_t id = 1 + at / op.keys.block_size;
      return write(id, at, id >> at % 8 & 1 ? ~uint64_t{0} : 0);
    }
    const Selection& selection = op.selection;
    const Choices<kIsPacked> choices(op, task.sample);
    const int query = at / kEach, which = at % kEach, row = query / selection.queries_per_row;
    const int block = choices.diagonal_block(query, which);
    bool is_chosen = false;
    for (int n = 0; n < selection.count && row < selection.rows && block >= 0; ++n)
      is_chosen |= choices.at(row * selection.count + n).block == static_cast<uint32_t>(block);
    write(choices.diagonal_mask_id(query, which), query,
          is_chosen ? first_bits(choices.keys_seen(query, block)) : 0);
  }
};

// Each group has room for as many entries as it could need. The last, and under causality the
// longest, comes first.
template <bool kIsPacked>
struct RowKernel {
  static constexpr int kThreads = 64, kResident = 8;
  using Listing = GroupListing<kThreads>;

  Attention op;
  uint32_t room;

  BS_DEVICE void operator()(HeadTask task) const {
    const Selection& selection = op.selection;
    const GroupTable table = op.rows.of_head(task.sample);
    const Choices<kIsPacked> choices(op, task.sample);
    const int per_member = op.queries.block_size, first_line = task.part * table.members;
    const auto first_id = [&](int64_t line) -> uint32_t {
      const int64_t row = line * per_member / selection.queries_per_row;
      return (row < selection.rows ? row : selection.rows) * selection.count;
    };
    const uint32_t first = first_id(first_line);
    Listing(table, table.groups + task.part * room, op.keys.blocks)
        .write(
            table.groups - 1 - task.part, first_line, first_id(first_line + table.members) - first,
            [&](uint32_t n) {
              const Choice choice = choices.at(first + n);
              const int member = first_query_of(op, choice) / per_member - first_line;
              return Mark{choice.block, member, pattern_of(op, choice)};
            },
            [&](int block, int member, uint32_t pattern) {
              return choices.mask_id((first_line + member) * per_member, block, pattern);
            });
  }
};

// The choices of each table, sorted by their group of keys, but in any order within one.
struct Buckets {
  uint32_t* ends;     // [tables, groups]; counts at first, then starts, and at last the ends
  uint32_t* numbers;  // [tables, ids], of the ids
  int groups;
  int64_t ids;
};

// A thread counts one choice, or else files it.
template <bool kIsPacked>
struct BucketKernel {
  static constexpr int kThreads = 128, kResident = 8;

  Attention op;
  Buckets buckets;
  bool is_filing;

  BS_DEVICE void operator()(HeadTask task) const {
    const uint32_t n = task.part * kThreads + thread_index();
    if (n >= buckets.ids) return;
    const Choice choice = Choices<kIsPacked>(op, task.sample).at(n);
    if (!choice.exists()) return;
    const uint32_t group = choice.block / op.column_groups.members;
    const uint32_t place = count_global(buckets.ends + task.sample * buckets.groups + group);
    if (is_filing) store_global(buckets.numbers + task.sample * buckets.ids + place, n);
  }
};

// From counts to starts.
struct ScanKernel {
  static constexpr int kThreads = 32, kResident = 16;

  Buckets buckets;

  BS_DEVICE void operator()(HeadTask task) const {
    uint32_t total = 0;
    for (int first = 0; first < buckets.groups; first += 32) {
      const bool exists = first + lane_index() < buckets.groups;
      uint32_t* own = buckets.ends + task.sample * buckets.groups + first + lane_index();
      const uint32_t start = take_in_turn(total, exists ? load_global<uint32_t>(own) : 0);
      if (exists) store_global(own, start);
    }
  }
};

// Each group has room for an entry for each of its choices.
template <bool kIsPacked>
struct ColumnKernel {
  static constexpr int kThreads = 256, kResident = 2;  // every query may choose the first block
  using Listing = GroupListing<kThreads>;

  Attention op;
  Buckets buckets;

  BS_DEVICE void operator()(HeadTask task) const {
    const GroupTable table = op.column_groups.of_head(task.sample);
    const Choices<kIsPacked> choices(op, task.sample);
    const uint32_t* end = buckets.ends + task.sample * buckets.groups + task.part;
    const uint32_t first = task.part == 0 ? 0 : load_global<uint32_t>(end - 1);
    const uint32_t* numbers = buckets.numbers + task.sample * buckets.ids + first;
    const int per_member = op.queries.block_size, first_line = task.part * table.members;
    Listing(table, table.groups + first, op.queries.blocks)
        .write(
            task.part, first_line, load_global<uint32_t>(end) - first,
            [&](uint32_t n) {
              const Choice choice = choices.at(load_global<uint32_t>(numbers + n));
              return Mark{first_query_of(op, choice) / per_member,
                          static_cast<int>(choice.block - first_line), pattern_of(op, choice)};
            },
            [&](int line, int member, uint32_t pattern) {
              return choices.mask_id(line * per_member, first_line + member, pattern);
            });
  }
};

template <bool kIsPacked>
void add_masks(Attention& op, const Stream& stream) {
  const int size = op.keys.block_size;
  const int64_t tables = op.selection.is_causal ? op.sharing.tables(op.sequences) : 0;
  const int64_t count = kPatterns - 1 + diagonal_masks(kIsPacked) * tables * op.q.axis.blocks;
  require(count < kSpare, "the selection is too large for a GPU: it needs ", count, " masks");
  op.masks = {stream.workspace<uint8_t>(count * size * size / 8), count, size};
  const auto write = [&](MaskKernel<kIsPacked> kernel, int64_t times) {
    launch(kernel, {times, 1, ceil_div(kernel.rows(), kernel.kThreads)}, 0, stream);
  };
  write({op, true}, op.queries.block_size != op.selection.queries_per_row);
  write({op, false}, tables);
}

GroupTable new_table(const Attention& op, int groups, int members, int64_t entries,
                     const Stream& stream) {
  const int64_t tables = op.sharing.tables(op.sequences), records = groups + entries;
  return {stream.workspace<uint32_t>(tables * records * (2 + members)), tables, records, groups,
          members};
}

template <bool kIsPacked>
void add_rows(Attention& op, QueryGroups shape, const Stream& stream) {
  const Selection& selection = op.selection;
  const int length = op.q.axis.length;
  op.queries = {length, shape.per_member, static_cast<int>(ceil_div(length, shape.per_member))};
  add_masks<kIsPacked>(op, stream);
  const int groups = ceil_div(op.queries.blocks, shape.members);
  const int64_t rows = std::min<int64_t>(
      shape.members * shape.per_member / selection.queries_per_row, selection.rows);
  const uint32_t room = std::min<int64_t>(rows * selection.count, op.keys.blocks);
  op.rows = op.row_groups = new_table(op, groups, shape.members, int64_t{groups} * room, stream);
  launch(RowKernel<kIsPacked>{op, room}, {op.rows.heads, 1, groups},
         RowKernel<kIsPacked>::Listing::shared_bytes(op.keys.blocks), stream);
}

template <bool kIsPacked>
void add_columns(Attention& op, const Stream& stream) {
  const int members = kGroupPositions / op.keys.block_size;
  const int groups = ceil_div(op.keys.blocks, members);
  const int64_t tables = op.rows.heads, ids = op.selection.rows * op.selection.count;
  op.column_groups = new_table(op, groups, members, ids, stream);
  const Buckets buckets{stream.workspace<uint32_t>(tables * groups),
                        stream.workspace<uint32_t>(tables * ids), groups, ids};
  const Grid of_ids{tables, 1, ceil_div(ids, BucketKernel<kIsPacked>::kThreads)};
  clear_words(buckets.ends, tables * groups, stream);
  launch(BucketKernel<kIsPacked>{op, buckets, false}, of_ids, 0, stream);
  launch(ScanKernel{buckets}, {tables, 1, 1}, 0, stream);
  launch(BucketKernel<kIsPacked>{op, buckets, true}, of_ids, 0, stream);
  launch(ColumnKernel<kIsPacked>{op, buckets}, {tables, 1, groups},
         ColumnKernel<kIsPacked>::Listing::shared_bytes(op.queries.blocks), stream);
}

}  // namespace

void add_row_table(Attention& op, QueryGroups shape, const Stream& stream) {
  (op.is_packed() ? add_rows<true> : add_rows<false>)(op, shape, stream);
}

void add_column_table(Attention& op, const Stream& stream) {
  (op.is_packed() ? add_columns<true> : add_columns<false>)(op, stream);
}

}  // namespace blocksparse::cuda
