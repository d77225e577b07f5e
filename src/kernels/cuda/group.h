// What a thread block of the fused op works on: a group of its own queries, and the keys that any
// of them sees, gathered. The pass for the keys' gradients swaps the two roles.
#pragma once

#include "kernels/common/attention.h"
#include "kernels/cuda/dense.h"

namespace blocksparse::cuda {

// The positions of the layout that a tensor has.
struct Extent {
  int first, count;

  // A bad offset is taken for 0, and the forward pass turns the results into NaN.
  static BS_DEVICE Extent of_queries(const Attention& op, int64_t sample) {
    const int64_t offset = op.q_offset(sample);
    return {op.fits(offset) ? static_cast<int>(offset) : 0, op.q.axis.length};
  }
  static BS_DEVICE Extent of_keys(const Attention& op) { return {0, op.k.axis.length}; }

  BS_DEVICE int end() const { return first + count; }
};

// One row of a thread block's own tiles.
struct Slot {
  int position, row;  // in the layout, and in the tensor
  int member;
  int head_step;  // from the thread block's first head
  bool exists;
};

// The members' positions side by side. For decoding, each comes `heads` times.
struct Group {
  GroupTable table;
  int index, first_slot, shift;
  Extent extent;
  int heads = 0;  // 0 unless decoding

  BS_DEVICE Slot at(int slot) const {
    slot += first_slot;
    const int member = heads ? 0 : slot >> shift;
    const uint32_t line = table.line(index, member);
    if (line >= static_cast<uint32_t>(kMaxLength >> shift)) return {};
    const int start = line << shift, size = 1 << shift;
    const int position = heads ? clamp(start, extent.first, extent.end()) + slot / heads
                               : start + (slot & (size - 1));
    const bool exists = start <= position && position < start + size && extent.first <= position &&
                        position < extent.end();
    return {position, position - extent.first, member, heads ? slot % heads : 0, exists};
  }

  // The same for all threads.
  BS_DEVICE bool is_empty() const {
    const int size = 1 << shift;
    for (int member = 0; member < table.members; ++member) {
      const int64_t start = int64_t{table.line(index, member)} << shift;
      if (start < extent.end() && extent.first < start + size) return false;
    }
    return true;
  }
};

// Eight adjacent gathered positions.
struct Unit {
  uint32_t entry;
  int position;
  uint32_t existing;  // a bit for each; 0 past the end, and for a bad entry
};

// The live blocks of a group, laid end to end, as far as the tensor reaches.
struct Gather {
  GroupTable table;
  int shift;
  Extent extent;
  const uint8_t* real;  // this sample's row of key_mask, or null
  uint32_t first_entry = 0;
  int length = 0;

  BS_DEVICE Gather(GroupTable table, int index, const Axis& crossed, Extent extent,
                   const uint8_t* real)
      : table(table), shift(count_bits(crossed.block_size - 1)), extent(extent), real(real) {
    const LineTable::Span span = table.span(index);
    if (!table.is_sound(span, crossed.blocks)) return;
    first_entry = table.lower_bound(span, extent.first >> shift);
    const uint32_t end = table.lower_bound(span, (extent.end() + crossed.block_size - 1) >> shift);
    length = end > first_entry ? (end - first_entry) << shift : 0;
  }

  static BS_DEVICE Gather of_keys(const Attention& op, int64_t sample, const Group& group) {
    return {group.table, group.index, op.keys, Extent::of_keys(op),
            op.key_mask ? op.key_mask + sample * op.k.axis.length : nullptr};
  }

  // `along` is a multiple of 8, and less than the length.
  BS_DEVICE int position(int along) const {
    const uint32_t cross = table.cross(first_entry + (along >> shift));
    const int start =
        cross < static_cast<uint32_t>(kMaxLength >> shift) ? cross << shift : kMaxLength;
    return start + (along & ((1 << shift) - 1));
  }

  BS_DEVICE Unit at(int along) const {
    if (along >= length) return {};
    const int first = position(along);
    const uint32_t existing =
        real_keys_of(real, extent.end(), 0, first, 8) & ~first_rows(extent.first - first);
    return {first_entry + (along >> shift), first, existing};
  }

  // For `fill`: a strip of one head of `dense`, from `along` on.
  BS_DEVICE Strip strip(const Dense& dense, int64_t sample, int64_t head, int along,
                        int column) const {
    const Unit unit = at(along & ~7);
    return strip_of(dense, sample, head, unit.position + along % 8 - extent.first,
                    unit.existing >> along % 8, column);
  }
};

}  // namespace blocksparse::cuda
