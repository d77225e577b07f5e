// A few columns may hold much of the key pass's work: every query sees the sinks. So a long group
// is split over thread blocks, whose sums are then added in a fixed order.
//
// The host cannot read the table, but it knows the number of its entries. It makes a slot for each
// so many of them, and a long group takes those that lie within its own entries.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/sequences.h"

namespace blocksparse::cuda {

// A task's part of a group.
struct Share {
  Schedule::Item item;
  int split, splits;
};

struct ColumnSplits {
  // Only the first groups are looked at. A layout has its longest there, and a selection its sinks.
  static constexpr int kCandidates = 256;

  uint32_t entries_per_slot = 0;
  int slots = 0;          // for each key head of each sequence; 0 if nothing is split
  float* sums = nullptr;  // [sequences, key heads, slots, 64 keys, width]: dk, and then dv

  static ColumnSplits plan(const Attention& op);

  static BS_INLINE int dv_column(const Attention& op) { return round_up(op.k.size, 8); }
  static BS_INLINE int width(const Attention& op) { return dv_column(op) + round_up(op.v.size, 8); }

  // For each sample. They come before those of the whole groups.
  BS_INLINE int tasks(const Attention& op) const {
    return op.is_packed() ? op.sequences * slots : slots;
  }

  struct Slots {
    uint32_t first, count;  // none if the group stays whole
  };

  // By the table of the key head's first query head.
  BS_INLINE Slots slots_of(const GroupTable& table, int group) const {
    if (slots == 0 || group >= kCandidates || group >= table.groups) return {};
    const LineTable::Span span = table.span(group);
    if (span.count < 2 * entries_per_slot) return {};
    const Slots own{(span.offset - table.groups) / entries_per_slot, span.count / entries_per_slot};
    return uint64_t{own.first} + own.count <= static_cast<uint32_t>(slots) ? own : Slots{};
  }

  // Of a sample's task. Its sequence is negative if it has nothing to do. All lanes take part.
  BS_DEVICE Share share(const Attention& op, const Schedule& schedule, int sample, int key_head,
                        int task) const {
    constexpr Share kNothing{{-1, 0}, 0, 1};
    const auto table_of = [&](int sequence) {
      return Sequence(op, sequence, key_head * op.heads_per_key_head, /*may_be_paged=*/false)
          .table(op.column_groups);
    };
    if (task >= tasks(op)) {
      const Schedule::Item item = schedule.item(sample, task - tasks(op));
      const bool is_whole =
          item.sequence >= 0 && slots_of(table_of(item.sequence), item.group).count == 0;
      return is_whole ? Share{item, 0, 1} : kNothing;
    }
    const int sequence = sample + task / slots, slot = task % slots;
    const GroupTable table = table_of(sequence);
    BS_NO_UNROLL
    for (int first = 0; first < kCandidates; first += 32) {
      const Slots own = slots_of(table, first + lane_index());
      const uint32_t owners = ballot(slot - own.first < own.count);
      if (owners == 0) continue;
      const int lane = count_bits(~owners & (owners - 1));
      return {{sequence, first + lane},
              static_cast<int>(slot - shuffle(own.first, lane)),
              static_cast<int>(shuffle(own.count, lane))};
    }
    return kNothing;
  }

  // Where a task that has a slot leaves the sums of one of its group's keys.
  BS_DEVICE Elements sums_of(const Attention& op, int sample, int key_head, int task,
                             int key) const {
    const int64_t slot = ((sample + task / slots) * op.k.heads + key_head) * slots + task % slots;
    return {sums + (slot * kGroupPositions + key) * width(op), DType::kFloat32};
  }
};

// Before and after the key pass.
ColumnSplits begin_column_splits(const Attention& op, const Stream& stream);
void finish_column_splits(const ColumnSplits& splits, const AttentionGrad& grad,
                          const Stream& stream);

}  // namespace blocksparse::cuda
