// Where `wgmma` finds the elements of an operand. A test compares this with NVIDIA's CuTe.
#pragma once

#include <cstdint>

namespace emulator {

// The 128-byte one, from a base that is aligned to it. No other is modelled.
constexpr bool has_wide_swizzle(uint64_t descriptor) { return descriptor >> 46 == 1 << 16; }

// Of a 16-bit element. `outer` is a row of a left operand, or a column of a right one. Adjacent
// elements follow the depth, or if `is_transposed` the other axis.
constexpr int described_address(uint64_t descriptor, bool is_transposed, int outer, int depth) {
  const auto field = [&](int bit) { return static_cast<int>(descriptor >> bit & 0x3fff) << 4; };
  const int start = field(0), leading = field(16), stride = field(32);
  const int line = is_transposed ? depth : outer, along = is_transposed ? outer : depth;
  const int address =
      start + line / 8 * stride + line % 8 * 128 + along / 64 * leading + along % 64 * 2;
  return address ^ (address >> 7 & 7) << 4;
}

}  // namespace emulator
