// How `wgmma` is told of an operand in shared memory.
#pragma once

#include "kernels/common/core/types.h"

namespace blocksparse::cuda::hopper {

// Of a tile in SpanOrder. A test compares it with NVIDIA's CuTe.
template <int kRowBytes>
class Descriptor {
 public:
  // An address has more than its 18 bits only in a cluster of thread blocks.
  BS_INLINE explicit Descriptor(uint32_t address)
      : low_(address / kGrain + (kSpanStride / kGrain << 16)) {}

  // From a multiple of 8 rows and of 32 bytes on. The hardware swizzles the address that it gets.
  BS_INLINE uint64_t at(int row, int byte) const {
    const uint32_t offset = row * kRowBytes + byte / 128 * kSpanStride + byte % 128;
    return uint64_t{kHigh} << 32 | (low_ + offset / kGrain);
  }

 private:
  static constexpr uint32_t kGrain = 16;  // bytes, in which addresses and strides are counted
  static constexpr uint32_t kSpanStride = 1024, kUnitStride = 8 * kRowBytes, kSwizzleOf128 = 1;
  static constexpr uint32_t kHigh = kUnitStride / kGrain | kSwizzleOf128 << 30;

  uint32_t low_;
};

}  // namespace blocksparse::cuda::hopper
