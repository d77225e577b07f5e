// Where a matrix descriptor of `wgmma` finds its elements of 16 bits.
//
// This follows the PTX manual's canonical layouts, as CuTe's `make_gmma_desc` states them.
#pragma once

#include <cstdint>

#include "machine_code/interpreter/fault.h"

namespace machine {

class Descriptor {
 public:
  explicit Descriptor(uint64_t bits)
      : start_(field(bits, 0)),
        leading_(field(bits, 16)),
        stride_(field(bits, 32)),
        width_(bits >> 62 ? 256 >> (bits >> 62) : 16) {
    if (bits >> 49 & 7) fault("a descriptor's base offset is not modelled");
  }

  // A row is one of M or N, and a depth one of the 16 of K. This is the address of the 8 depths
  // of a row that start at `depth`.
  uint32_t k_major(int row, int depth) const {
    return swizzled(row % 8 * width_ + row / 8 * stride_ +
                    depth / 8 * (width_ == 16 ? leading_ : 16));
  }

  // The address of the 8 rows that start at `row`, at one depth.
  uint32_t mn_major(int row, int depth) const {
    const uint32_t along = width_ == 16 ? stride_ : leading_,
                   down = width_ == 16 ? leading_ : stride_;
    return swizzled(2 * row % width_ + 2 * row / width_ * along + depth % 8 * width_ +
                    depth / 8 * down);
  }

 private:
  static uint32_t field(uint64_t bits, int first) { return (bits >> first & 0x3fff) << 4; }

  // The swizzle works on the address itself: its bits from 7 up flip those from 4 up.
  uint32_t swizzled(uint32_t offset) const {
    const uint32_t address = start_ + offset;
    return address ^ (address >> 3 & (width_ - 16));
  }

  uint32_t start_, leading_, stride_;
  uint32_t width_;  // the bytes of a swizzled line, or 16 with no swizzle
};

}  // namespace machine
