// Which element of a matrix each lane holds. A test compares these with NVIDIA's CuTe.
#pragma once

namespace emulator {

struct Element {
  int row, column;
};

// `value` counts through a lane's registers, low half first. A register holds `packed` values.

// mma's a, [16, depth].
constexpr Element left_element(int lane, int value, int packed) {
  const int word = value / packed;
  return {lane / 4 + word % 2 * 8, (word / 2 * 4 + lane % 4) * packed + value % packed};
}

// mma's b, [depth, 8].
constexpr Element right_element(int lane, int value, int packed) {
  return {(value / packed * 4 + lane % 4) * packed + value % packed, lane / 4};
}

// mma's c, [16, 8].
constexpr Element sum_element(int lane, int value) {
  return {lane / 4 + value / 2 * 8, lane % 4 * 2 + value % 2};
}

// wgmma's c, [64, columns], for any thread of the group.
constexpr Element group_sum_element(int thread, int value) {
  const Element in_unit = sum_element(thread % 32, value % 4);
  return {thread / 32 * 16 + in_unit.row, value / 4 * 8 + in_unit.column};
}

// ldmatrix.x4: the row is the lane that gave its address, and the column counts 16-bit values.
constexpr Element loaded_element(int lane, int value, bool transposed) {
  const int first = value / 2 * 8, own = lane / 4, paired = lane % 4 * 2 + value % 2;
  return transposed ? Element{first + paired, own} : Element{first + own, paired};
}

}  // namespace emulator
