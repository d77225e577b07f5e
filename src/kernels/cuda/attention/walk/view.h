// What one warp sees of a step's units.
//
// Quad n looks at unit n. So the warp's vote on the units has four bits for each, and is already
// a mask of cells.
#pragma once

#include "kernels/cuda/attention/walk/gather.h"
#include "kernels/cuda/primitives/sums.h"

namespace blocksparse::cuda {

template <int kUnits>
struct View {
  static constexpr uint32_t kAllCells = ~0u >> (32 - 4 * kUnits);

  uint32_t live;     // the cells of the units that the warp must multiply
  uint32_t visible;  // this lane's; within `live`
  bool is_full;      // every lane sees every cell
  int position;      // of this quad's unit

  BS_DEVICE bool is_live(int unit) const { return live >> 4 * unit & 1; }
  BS_DEVICE int position_of(int unit) const { return shuffle(position, 4 * unit); }

  // Of kCount units from `first` on. All lanes take part.
  template <int kCount>
  BS_DEVICE View<kCount> part(int first) const {
    if constexpr (kCount == kUnits) {
      return *this;
    } else {
      return {live >> 4 * first & View<kCount>::kAllCells, visible >> 4 * first, is_full,
              position_of(first + quad_index() % kCount)};
    }
  }

  BS_DEVICE void hide(Sums<kUnitRows * kUnits>& x, float hidden) const {
    if (!is_full) x.keep(visible, hidden);
  }
};

// The layout's element masks, as masks of cells.
//
// A unit and a half of the warp's rows meet in 8 x 8 bits, a byte for each query. A quad loads
// these for its unit, each lane two bytes for each half. Then every lane collects its own bits.
template <Owner kOwner, bool kMayDecode>
struct ElementMasks {
  const MaskBits& masks;
  const GroupTable& table;
  const LaneSeats& own;

  // `unit` is this quad's, or nothing if it is not live. All lanes take part.
  template <int kUnits>
  BS_DEVICE uint32_t visible_cells(const Unit& unit) const {
    const uint32_t bytes = load_two_bytes(unit, 0) | load_two_bytes(unit, 1) << 16;
    // Which lane of a quad has this lane's queries, and where in its word the four bits lie.
    const int holder = kOwnsKeys ? index_in_quad() : quad_index() / 2;
    const int first_bit = kOwnsKeys ? quad_index() : quad_index() % 2 * 8 + 2 * index_in_quad();
    constexpr uint32_t kFourBits = kOwnsKeys ? 0x01010101 : 0x00030003;
    // Multiplying by this adds shifted copies, which bring the four together in the top bits.
    constexpr uint32_t kToTop = kOwnsKeys ? 0x10204080 : 0x10004000;
    uint32_t cells = 0;
    BS_UNROLL
    for (int n = kUnits - 1; n >= 0; --n)
      cells = cells << 4 | (shuffle(bytes, 4 * n + holder) >> first_bit & kFourBits) * kToTop >> 28;
    return cells;
  }

 private:
  static constexpr bool kOwnsKeys = kOwner == Owner::kKeys;

  // For queries 2 t and 2 t + 1 of the eight, where t is the lane's index in its quad.
  BS_DEVICE uint32_t load_two_bytes(const Unit& unit, int half) const {
    const int member = opaque(own.member[half]), first = 2 * index_in_quad();
    // Only a position's place in its block counts. But for decoding, its seat tells that.
    const int own_seat = own.first_seat + 16 * warp_index() + 8 * half;
    const auto own_query = [&](int n) -> int {
      return kMayDecode ? shuffle(own.at[half].position, 4 * n) : own_seat + n;
    };
    const int key = kOwnsKeys ? own_seat : unit.position;
    int queries[2];
    uint32_t existing = 0;
    BS_UNROLL
    for (int i = 0; i < 2; ++i) {
      queries[i] = kOwnsKeys ? unit.position + first + i : own_query(first + i);
      existing |= (kOwnsKeys ? (unit.existing() >> (first + i) & 1) * 0xff : unit.existing())
                  << 8 * i;
    }
    // Without an early return, so that the loads for both halves overlap.
    const bool has_block = unit.flags >> kLiveFlags >> member & 1;
    const uint32_t id = table.mask_id(unit.entry, member);
    uint32_t bytes = id == kFullBlock ? 0xffff : 0;
    if (has_block && id != kFullBlock && id <= masks.count)
      bytes = *masks.byte(id, queries[0], key) | *masks.byte(id, queries[1], key) << 8;
    return has_block ? bytes & existing : 0;
  }
};

}  // namespace blocksparse::cuda
