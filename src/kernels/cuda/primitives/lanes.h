// A thread's place in its warp, and what the lanes of a warp combine.
#pragma once

#include "kernels/cuda/primitives/ptx.h"

namespace blocksparse::cuda {

BS_DEVICE int lane_index() { return thread_index() % 32; }
BS_DEVICE int warp_index() { return thread_index() / 32; }

// For the tensor cores, a warp is 8 quads of 4 lanes. In an 8 x 8 matrix a quad holds a row, and
// each of its lanes two adjacent elements.
BS_DEVICE int quad_index() { return thread_index() % 32 / 4; }
BS_DEVICE int index_in_quad() { return thread_index() % 4; }

// The value of the lane whose index differs from this one's in the bits of `lanes`.
BS_DEVICE float exchange(float x, int lanes) {
  return float_of_bits(shuffle_xor(bits_of_float(x), lanes));
}
BS_DEVICE int64_t exchange(int64_t x, int lanes) {
  const uint64_t low = shuffle_xor(x, lanes);
  return uint64_t{shuffle_xor(x >> 32, lanes)} << 32 | low;
}

// Combines a value over each run of `lanes` lanes, a power of 2, and leaves the result in all.
template <class Value, class Combine>
BS_DEVICE Value across_lanes(int lanes, Value x, Combine combine) {
  BS_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance >= lanes) break;
    x = combine(x, exchange(x, distance));
  }
  return x;
}

// The lanes take `count` numbers each from `next` on, in their order. Returns this lane's first,
// and moves `next`, which is the same in all, past the last.
BS_DEVICE uint32_t take_in_turn(uint32_t& next, uint32_t count) {
  uint32_t end = count;
  BS_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const uint32_t earlier = shuffle(end, (lane_index() - distance) & 31);
    if (lane_index() >= distance) end += earlier;
  }
  const uint32_t first = next + end - count;
  next += shuffle(end, 31);
  return first;
}

BS_DEVICE float sum_of_lanes(int lanes, float x) {
  return across_lanes(lanes, x, [](float a, float b) { return a + b; });
}

// Ignores NaN.
BS_DEVICE float max_of_lanes(int lanes, float x) {
  return across_lanes(lanes, x, [](float a, float b) { return fmaxf(a, b); });
}

}  // namespace blocksparse::cuda
