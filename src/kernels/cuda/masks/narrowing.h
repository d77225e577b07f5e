// What the kernels that narrow a table share. A job makes one group of one new table, for one
// sequence, from its candidates: the entries of an old group, or without a layout all blocks.
//
// Packed sequences share their tables, but each has groups of its own there.
#pragma once

#include "kernels/common/attention/packing.h"
#include "kernels/cuda/attention/sequences.h"
#include "kernels/cuda/primitives/grid.h"

namespace blocksparse::cuda {

struct Job {
  struct alignas(16) Listed {
    int sequence;  // negative if there is no job
    uint32_t group, old_group;
    uint32_t first;  // the first candidate: an entry of the old table, or else a block
  } is;
  LineTable::Span entries;  // in the new table, one for each candidate
  // Without a layout, the candidates that the causal diagonal may cut.
  LineTable::Span diagonal;
};

struct Narrowing {
  Attention op;
  Owner owner;
  GroupTable old, table;  // `old` has no words without a layout
  TableSharing sharing;
  MaskBits masks;  // without bytes if the old ones stay
  int* sequence_of_group;
  bool drops_padding;  // the blocks that key_mask hides

  int jobs;  // of one table
  // Without a layout, each job has a fixed room. Otherwise the jobs of a table share one.
  uint32_t entry_room, mask_room;
  int first_group;  // of this band

  struct Counters {
    uint32_t jobs, entries, masks;
  }* counters;          // [tables]
  Job::Listed* listed;  // [tables, jobs]
  Schedule old_groups;

  BS_INLINE bool has_old() const { return !op.selection.is_all; }
  BS_INLINE bool owns_keys() const { return owner == Owner::kKeys; }
  BS_INLINE const Axis& own_axis() const { return owns_keys() ? op.keys : op.queries; }
  BS_INLINE const Axis& crossed_axis() const { return owns_keys() ? op.queries : op.keys; }
  BS_INLINE const Side& own_side() const { return owns_keys() ? op.k_side : op.q_side; }
  // Off the diagonal, all groups then share one element mask for each key block. Those come last.
  BS_INLINE bool has_masks_by_keys() const {
    return !has_old() && op.mask.is_given() && op.mask.row_stride == 0 && !op.is_packed();
  }
  BS_INLINE bool has_mask_for_each_entry() const {
    return op.mask.is_given() && !has_masks_by_keys();
  }
  BS_INLINE bool may_drop() const { return op.may_hide_blocks() || drops_padding; }

  BS_DEVICE Extent own_extent(const Placement& at) const {
    return owns_keys() ? at.keys : at.queries;
  }
  BS_DEVICE Extent crossed_extent(const Placement& at) const {
    return owns_keys() ? at.queries : at.keys;
  }

  // A task's sample and head are those of its table.
  BS_DEVICE int64_t number(HeadTask task) const { return task.sample * sharing.heads + task.head; }
  BS_DEVICE Sequence sequence_of(HeadTask task, int index) const {
    return {op, index, task.head * sharing.sharers};
  }
  BS_DEVICE uint32_t* record(HeadTask task, uint32_t at) const {
    return const_cast<uint32_t*>(table.of_head(number(task)).record(at));
  }
  BS_DEVICE uint32_t line(const Sequence& sequence, uint32_t old_group, int member) const {
    return has_old() ? sequence.table(old).line(old_group, member)
                     : old_group * table.members + member;
  }

  // Writes the group's own record.
  BS_DEVICE void open(HeadTask task, const Job& job) const {
    if (sequence_of_group && number(task) == 0)
      store_global(sequence_of_group + job.is.group, job.is.sequence);
    if (job.is.sequence < 0) return;
    const Sequence sequence = sequence_of(task, job.is.sequence);
    uint32_t* fields = record(task, job.is.group);
    store_global(fields, job.entries.offset);
    store_global(fields + 1, job.entries.count);
    BS_NO_UNROLL
    for (int member = 0; member < table.members; ++member)
      store_global(fields + 2 + member, line(sequence, job.is.old_group, member));
  }

  BS_DEVICE Job job(HeadTask task, int n) const {
    if (!has_old()) return job_of_all_blocks(task, n);
    Job job{load_global<Job::Listed>(listed + number(task) * jobs + n), {}, {}};
    if (job.is.sequence < 0) return job;
    const uint32_t* fields = record(task, job.is.group);
    job.entries = {load_global<uint32_t>(fields), load_global<uint32_t>(fields + 1)};
    return job;
  }

  // A sequence's rows lie in at most two groups more than they fill.
  static BS_INLINE int64_t first_packed_group(int64_t sequence, int64_t first_row) {
    return first_row / kGroupPositions + 2 * sequence;
  }

 private:
  BS_DEVICE Job job_of_all_blocks(HeadTask task, int n) const {
    Job job{
        {static_cast<int>(task.sample), uint32_t(n), 0, 0}, {table.groups + n * entry_room, 0}, {}};
    int64_t place = first_group + n;
    if (op.is_packed()) {
      const int64_t* bounds = own_side().bounds;
      const int64_t index = first_sequence(
          op, [&](int64_t s) { return place < first_packed_group(s + 1, bounds[s + 1]); });
      job.is.sequence = -1;
      if (index == op.sequences) return job;
      const Extent own = own_extent(op.placement(index));
      place += own.first / kGroupPositions - first_packed_group(index, bounds[index]);
      if (place < 0 || place > kMaxLength / kGroupPositions ||
          !own.overlaps(place * kGroupPositions, kGroupPositions))
        return job;
      job.is.sequence = index;
    } else if (!owns_keys()) {
      place = (op.queries.blocks - 1) / table.members - place;  // the longest first
    }
    job.is.old_group = place;

    const Sequence sequence = sequence_of(task, job.is.sequence);
    const int size = op.block_size(), span = table.members * size, lead = sequence.causal_lead();
    const Extent own = own_extent(sequence).within(place * span, span);
    const Extent seen = owns_keys() ? sequence.queries.within(own.first + 1 - lead, 4 * kMaxLength)
                                    : sequence.keys_for_queries_below(own.end());
    if (own.count == 0 || seen.count == 0) return job;
    const int first = seen.first / size, end = (seen.end() + size - 1) / size;
    job.is.first = first;
    job.entries.count = end - first;
    if (owns_keys()) {
      job.diagonal.count = clamp((own.end() - lead + size - 1) / size, first, end) - first;
    } else {
      job.diagonal.offset = clamp((own.first + lead) / size, first, end) - first;
      job.diagonal.count = job.entries.count - job.diagonal.offset;
    }
    return job;
  }
};

// The kernels, in their order. Only an old table has jobs to list, and only `may_drop` leaves gaps.
void list_jobs(const Narrowing& plan, Grid tables, const Stream& stream);
void judge_blocks(const Narrowing& plan, Grid tables, const Stream& stream);
void close_gaps(const Narrowing& plan, Grid tables, const Stream& stream);

}  // namespace blocksparse::cuda
