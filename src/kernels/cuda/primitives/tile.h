// Swizzled tiles in shared memory.
#pragma once

#include "kernels/cuda/primitives/lanes.h"

namespace blocksparse::cuda {

// A thread moves a chunk at a time, and the 8 chunks of a span cover all banks.
constexpr int kChunkBytes = 16, kSpanBytes = 128;

// Tiles are filled, and products skipped, in units of 8 adjacent rows.
constexpr int kUnitRows = 8;

// Where a tile keeps a byte of a row. Both orders permute the chunks of each span by the row's
// place in its unit, so that one chunk of 8 rows has no bank conflict.
//
// In this one, nor do two chunks of 4 adjacent or alternate rows, or four chunks of 2 rows.
struct RowOrder {
  static BS_DEVICE constexpr int offset(int row, int byte, int row_bytes) {
    return row * row_bytes + (byte ^ ((row ^ row << 2) & 7) * kChunkBytes);
  }
  static constexpr int kSpanStride = kSpanBytes;
};

// The 128-byte swizzle that Hopper's tensor cores read. One span of a unit's 8 rows makes 1,024
// adjacent bytes, which must start at a multiple of that.
struct SpanOrder {
  static constexpr int kSpanStride = kUnitRows * kSpanBytes;
  static BS_DEVICE constexpr int offset(int row, int byte, int row_bytes) {
    return (row & -kUnitRows) * row_bytes + (byte & -kSpanBytes) * kUnitRows +
           (row & 7) * kSpanBytes + ((byte & (kSpanBytes - 1)) ^ (row & 7) * kChunkBytes);
  }
};

template <int kRowBytes, class Order = RowOrder>
struct Tile {
  static_assert(kRowBytes % kSpanBytes == 0);

  int base;  // its address, a multiple of kSpanBytes

  static BS_DEVICE constexpr int swizzled(int row, int byte) {
    return Order::offset(row, byte, kRowBytes);
  }

  BS_DEVICE int address(int row, int byte) const { return base + swizzled(row, byte); }

  // A lane's own place, from which it moves by distances that the compiler knows.
  struct Place {
    int address;

    // The swizzle is linear under exclusive or. So all moves come from at most 8 addresses and an
    // instruction's constant offset. Within a unit and a span, the distances must have no bit in
    // common with the place.
    BS_DEVICE int moved(int rows, int bytes) const {
      const int distance = swizzled(rows, bytes);
      return (address ^ (distance & (kSpanBytes - 1))) + (distance & -kSpanBytes);
    }
  };

  BS_DEVICE Place place(int row, int byte) const { return {address(row, byte)}; }

  // The part from a multiple of kUnitRows and of kSpanBytes on.
  BS_DEVICE Tile from(int row, int byte = 0) const {
    return {base + row * kRowBytes + byte * (Order::kSpanStride / kSpanBytes)};
  }
};

}  // namespace blocksparse::cuda
