// Segment ids in the fused kernels.
//
// The ranges of a warp's ids and of a unit's mostly show that all are equal, or none. Only where a
// segment ends are they compared one by one.
#pragma once

#include "kernels/cuda/attention/walk/gather.h"
#include "kernels/cuda/primitives/sums.h"

namespace blocksparse::cuda {

struct alignas(16) IdRange {
  int64_t low = INT64_MAX, high = INT64_MIN;  // empty

  BS_DEVICE IdRange joined(IdRange other) const {
    return {low < other.low ? low : other.low, high > other.high ? high : other.high};
  }
};

BS_DEVICE IdRange exchange(IdRange range, int lanes) {
  return {exchange(range.low, lanes), exchange(range.high, lanes)};
}

template <Owner kOwner, int kWarps>
struct Segments {
  const Sequence& sequence;
  const LaneSeats& own;
  int ranges;  // the address of an IdRange for each warp, in shared memory

  // All threads call this first.
  BS_DEVICE void publish_ranges() const {
    IdRange range;
    for (const Seat& seat : own.at) {
      if (seat.exists) range = range.joined({own_id(seat), own_id(seat)});
    }
    range = across_lanes(32, range, [](IdRange a, IdRange b) { return a.joined(b); });
    if (lane_index() == 0) store_shared(ranges + warp_index() * sizeof(IdRange), range);
    sync_threads();
  }

  // The unit with its flags for each warp; or nothing, if none sees it.
  BS_DEVICE Unit flagged(Unit unit) const {
    IdRange range;
    BS_UNROLL
    for (int n = 0; n < kUnitRows; ++n) {
      if (unit.existing() >> n & 1) range = range.joined({id_in(unit, n), id_in(unit, n)});
    }
    bool is_seen = false;
    BS_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      const IdRange other = load_shared<IdRange>(ranges + warp * sizeof(IdRange));
      const bool is_apart = range.high < other.low || other.high < range.low;
      const bool is_mixed = range.low != range.high || other.low != other.high;
      unit.flags |= (uint32_t{is_apart} << kApartFlags | uint32_t{is_mixed} << kMixedFlags) << warp;
      is_seen |= !is_apart;
    }
    return is_seen ? unit : Unit{};
  }

  // The mask of this lane's cells whose two ids are equal, in the units unit_at(n).
  template <class UnitAt>
  BS_DEVICE uint32_t equal_cells(int units, UnitAt unit_at) const {
    const int64_t ids[] = {own.at[0].exists ? own_id(own.at[0]) : 0,
                           own.at[1].exists ? own_id(own.at[1]) : 0};
    uint32_t mask = 0;
    BS_NO_UNROLL
    for (int n = 0; n < units; ++n) {
      const Unit unit = unit_at(n);
      Sums<kUnitRows>::for_each_cell([&](Cell cell) {
        const int column = cell.column_in_unit();
        if (unit.existing() >> column & 1 && id_in(unit, column) == ids[cell.half])
          mask |= 1u << Cell{n, cell.half, cell.odd}.bit();
      });
    }
    return mask;
  }

 private:
  BS_DEVICE int64_t own_id(const Seat& seat) const {
    const int row = opaque(seat.row);
    return kOwner == Owner::kKeys ? sequence.key_segment(row) : sequence.query_segment(row);
  }
  BS_DEVICE int64_t id_in(const Unit& unit, int n) const {
    return kOwner == Owner::kKeys ? sequence.query_segment(unit.row + n)
                                  : sequence.key_segment(unit.row + n);
  }
};

}  // namespace blocksparse::cuda
