#include "kernels/cuda/attention/sequences.h"

#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/piece.h"

namespace blocksparse::cuda {
namespace {

struct PreparingKernel {
  static constexpr int kThreads = 128, kResident = 4, kWarps = kThreads / 32;
  static constexpr int kMostParts = 256;

  Attention op;
  Owner owner;
  Output outputs[2];
  Schedule::Item* items;
  int parts;  // thread blocks for a sample

  BS_INLINE const Side& side() const { return owner == Owner::kKeys ? op.k_side : op.q_side; }
  BS_INLINE const GroupTable& table() const {
    return owner == Owner::kKeys ? op.column_groups : op.row_groups;
  }

  BS_INLINE int line_size() const {
    return (owner == Owner::kKeys ? op.keys : op.queries).block_size;
  }

  // A sequence has at most as many groups as blocks, and its rows lie in at most two blocks more
  // than they fill. So its items follow from its bounds alone. A selection's groups have adjacent
  // members, and so count as large blocks.
  BS_INLINE int64_t first_item(int64_t sequence, int64_t first_row) const {
    return first_row / (op.selection.is_given ? kGroupPositions : line_size()) + 2 * sequence;
  }
  BS_INLINE int64_t item_count() const {
    return op.narrowed.sequence_of_group ? table().groups : first_item(op.sequences, side().rows);
  }

  BS_DEVICE Extent extent_of(int64_t sequence) const {
    const Placement placement = op.placement(sequence);
    return owner == Owner::kKeys ? placement.keys : placement.queries;
  }

  // Each warp finds this for itself.
  BS_DEVICE bool is_sound(int64_t sample) const {
    if (!op.is_packed()) return op.placement(sample).fits;
    bool fits = op.q_side.bounds[0] == 0 && op.k_side.bounds[0] == 0;
    for (int64_t sequence = lane_index(); sequence < op.sequences; sequence += 32)
      fits &= op.placement(sequence).fits;
    return !any_lane(!fits);
  }

  BS_DEVICE void fill(const Output& output, HeadTask task, int begin, int end, float value) const {
    const Elements first = output.elements + (task.sample * side().rows + begin) * output.width;
    const int64_t count = (end - begin) * output.width;
    Eight values;
    for (float& x : values.at) x = value;
    for (int64_t at = 8 * (task.part * kThreads + thread_index()); at < count;
         at += 8 * parts * kThreads) {
      store({first + at, static_cast<int>(count - at < 8 ? count - at : 8)}, values);
    }
  }

  BS_DEVICE bool meets(int group, Extent extent) const {
    bool found = false;
    for (int member = 0; member < table().members; ++member)
      found |=
          extent.overlaps(start_of_line(table().line(group, member), line_size()), line_size());
    return found;
  }

  BS_DEVICE void leave_spare(int64_t at, int64_t end, int step) const {
    for (; at < end; at += step) store_global(items + at, Schedule::Item{-1, 0});
  }

  // A warp lists the groups of one sequence, in the order of the table.
  BS_DEVICE void list_groups(int sequence) const {
    const Extent extent = extent_of(sequence);
    int64_t at = first_item(sequence, side().bounds[sequence]);
    const int64_t end = first_item(sequence + 1, side().bounds[sequence + 1]);
    for (int first = 0; first < table().groups && extent.count > 0; first += 32) {
      const int group = first + lane_index();
      const bool is_needed = group < table().groups && meets(group, extent);
      const uint32_t needed = ballot(is_needed);
      const int64_t own = at + count_bits(needed & ((1u << lane_index()) - 1));
      // Only a damaged table could have too many.
      if (is_needed && own < end) store_global(items + own, Schedule::Item{sequence, group});
      at += count_bits(needed);
    }
    leave_spare(at + lane_index(), end, 32);
  }

  BS_DEVICE void operator()(HeadTask task) const {
    const bool sound = is_sound(task.sample);
    const auto [begin, end] =
        sound ? side().padding(task.sample, op.sequences) : Side::Padding{0, side().rows};
    for (const Output& output : outputs)
      fill(output, task, begin, end, sound ? output.padding : float_of_bits(kNanBits));
    if (!op.is_packed()) return;

    const int thread = task.part * kThreads + thread_index();
    if (thread == 0) store_global(items + item_count(), Schedule::Item{sound ? 0 : -1, 0});
    if (const int* sequence_of_group = op.narrowed.sequence_of_group) {
      for (int group = thread; group < item_count(); group += parts * kThreads) {
        const int sequence = sound ? load_global<int>(sequence_of_group + group) : -1;
        store_global(items + group, Schedule::Item{sequence, group});
      }
      return;
    }
    leave_spare((sound ? first_item(op.sequences, begin) : 0) + thread, item_count(),
                parts * kThreads);
    for (int sequence = thread / 32; sound && sequence < op.sequences; sequence += parts * kWarps)
      list_groups(sequence);
  }
};

}  // namespace

Schedule prepare_launch(const Attention& op, Owner owner, Output first, Output second,
                        const Stream& stream) {
  PreparingKernel kernel{op, owner, {first, second}, nullptr, 1};
  Schedule schedule{nullptr, kernel.table().groups};
  if (!op.may_have_padding()) return schedule;

  // Most rows are no padding, so a thread may be left with many pieces.
  int64_t parts = kernel.side().rows * first.width / (kernel.kThreads << 8);
  if (op.is_packed()) {
    kernel.items = stream.workspace<Schedule::Item>(kernel.item_count() + 1);
    schedule = {kernel.items, kernel.item_count()};
    parts = std::max(parts, ceil_div(op.sequences, kernel.kWarps));
  }
  kernel.parts = clamp(parts, 1, kernel.kMostParts);
  launch(kernel, {op.batch, 1, kernel.parts}, 0, stream);
  return schedule;
}

}  // namespace blocksparse::cuda
