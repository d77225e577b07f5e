// The rows that a thread block of the fused op owns: a group of queries, for which it gathers keys.
// The kernel for the keys' gradients swaps the two roles.
#pragma once

#include "kernels/common/attention/sequence.h"
#include "kernels/cuda/primitives/lanes.h"

namespace blocksparse::cuda {

enum class Owner { kQueries, kKeys };

// The same sequence, with its extents found again. For code outside a kernel's inner steps, so that
// they hold no registers meanwhile.
BS_DEVICE Sequence anew(const Sequence& sequence) {
  return {sequence.op(), opaque(sequence.index), opaque(sequence.head), sequence.is_paged};
}

// One row of a thread block's own tiles.
struct Seat {
  int position, row;  // in the layout, and in the tensor
  int head_step;      // from the thread block's first head
  bool exists;
};

// Past every extent for a spare line, or a bad one.
BS_DEVICE int start_of_line(uint32_t line, int block_size) {
  const int shift = count_bits(block_size - 1);
  const uint32_t limit = int{kMaxLength} >> shift;
  return (line < limit ? line : limit) << shift;
}

// The members' positions side by side, 16 to a warp.
struct Group {
  GroupTable table;
  int index, first_seat, block_size;
  Extent extent;
  // For decoding, each query comes once for each of these heads. The members then divide 64 seats
  // among them, or a single one has as many as it needs.
  int folded_heads = 0;

  BS_DEVICE bool is_decoding() const { return folded_heads != 0; }
  BS_DEVICE int shift() const { return count_bits(block_size - 1); }

  // Of a warp's first or second 8 rows.
  BS_DEVICE int member(int half) const {
    if (!is_decoding()) return first_of(half) >> shift();
    return first_of(half) * table.members / kGroupPositions & (table.members - 1);
  }

  // This lane's row among those.
  BS_DEVICE Seat seat(int half) const {
    const int seat = first_of(half) + quad_index(), start = start_of(member(half));
    int position = start + (seat & (block_size - 1)), head_step = 0;
    if (is_decoding()) {
      const int in_member =
          table.members == 1 ? seat : seat & (kGroupPositions / table.members - 1);
      position = (start < extent.first ? extent.first : start) + in_member / folded_heads;
      head_step = in_member % folded_heads;
    }
    const bool exists = extent.contains(position) && position < start + block_size;
    return {position, extent.row_of(position), head_step, exists};
  }

  // The same in all warps. All lanes take part.
  BS_DEVICE bool is_empty() const {
    return !any_lane(extent.overlaps(start_of(lane_index() & (table.members - 1)), block_size));
  }

 private:
  BS_DEVICE int first_of(int half) const { return first_seat + 16 * warp_index() + 8 * half; }

  BS_DEVICE int start_of(int member) const {
    return start_of_line(table.line(index, member), block_size);
  }
};

struct RowPair {
  Elements at[2];
};

// This lane's two rows of its warp's 16.
struct LaneSeats {
  Seat at[2];
  int member[2];
  int first_seat;
  uint32_t members = 0;  // a bit for each that has a position in the warp

  // A key that key_mask hides counts as absent.
  BS_DEVICE LaneSeats(const Sequence& sequence, const Group& group, Owner owner)
      : first_seat(group.first_seat) {
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      Seat& seat = at[half] = group.seat(half);
      if (owner == Owner::kKeys) seat.exists = seat.exists && sequence.real_keys(seat.position, 1);
      member[half] = group.member(half);
      if (any_lane(seat.exists)) members |= 1u << member[half];
    }
  }

  // Where they start, if they are of one head.
  BS_DEVICE RowPair in(Rows rows) const { return {{rows.at(at[0].row), rows.at(at[1].row)}}; }
};

}  // namespace blocksparse::cuda
