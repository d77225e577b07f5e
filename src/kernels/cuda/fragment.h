// A warp's operands and sums for the tensor cores, alike for all three types.
//
// All are made of 8 x 8 matrices, in which lane 4 r + t holds elements 2 t and 2 t + 1 of row r.
// TF32 has another order along the depth, but a sum does not mind so long as both operands agree.
#pragma once

#include <type_traits>

#include "kernels/cuda/tile.h"

namespace blocksparse::cuda {

BS_DEVICE int lane_row() { return lane_index() / 4; }
BS_DEVICE int lane_column() { return lane_index() % 4 * 2; }

template <class T>
using Pair = std::conditional_t<sizeof(T) == 2, uint32_t, float2>;

// The left factor is [outer, depth] and the right one [depth, outer].
enum class Side { kLeft, kRight };

// 16 along the outer axis by 16 along the depth. The matrices are in the order that mma takes.
template <class T, Side kSide>
struct Fragment {
  Pair<T> matrices[4];

  static BS_DEVICE int outer_of(int m) { return 8 * (kSide == Side::kLeft ? m % 2 : m / 2); }
  static BS_DEVICE int depth_of(int m) { return 8 * (kSide == Side::kLeft ? m / 2 : m % 2); }
};

struct Corner {
  int row, column;
};

// corner(outer, depth), for 0 or 8 of each, says where that matrix lies in the tile. The tile's
// rows run along the outer axis, or along the depth if kDepthInRows.
template <Side kSide, bool kDepthInRows, class From, class Locate>
BS_DEVICE Fragment<typename From::T, kSide> load_fragment(From tile, Locate corner) {
  Fragment<typename From::T, kSide> fragment;
  if constexpr (sizeof(typename From::T) == 2) {
    const int m = lane_index() / 8;
    const Corner at = corner(fragment.outer_of(m), fragment.depth_of(m));
    load_matrices<kDepthInRows>(fragment.matrices,
                                tile.offset(at.row + lane_index() % 8, at.column));
  } else {
    BS_UNROLL
    for (int m = 0; m < 4; ++m) {
      const Corner at = corner(fragment.outer_of(m), fragment.depth_of(m));
      if constexpr (kDepthInRows) {
        const int row = at.row + lane_column(), column = at.column + lane_row();
        fragment.matrices[m] = {load_shared<float>(tile.offset(row, column)),
                                load_shared<float>(tile.offset(row + 1, column))};
      } else {
        fragment.matrices[m] =
            load_shared<float2>(tile.offset(at.row + lane_row(), at.column + lane_column()));
      }
    }
  }
  return fragment;
}

// A fragment that lies in one piece, from (outer, depth) on.
template <Side kSide, bool kDepthInRows, class From>
BS_DEVICE auto load_fragment(From tile, int outer, int depth) {
  return load_fragment<kSide, kDepthInRows>(tile, [=](int o, int d) {
    return kDepthInRows ? Corner{depth + d, outer + o} : Corner{outer + o, depth + d};
  });
}

// A float32 as the sum of two TF32 values, which together keep 21 bits of it.
template <int kCount>
struct Split {
  uint32_t high[kCount], low[kCount];

  BS_DEVICE explicit Split(const float (&x)[kCount]) {
    BS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      high[i] = to_tf32(x[i]);
      low[i] = to_tf32(x[i] - float_of_bits(high[i]));
    }
  }
};

// c [16, 8] += left times the first or second `half` of right.
template <class T>
BS_DEVICE void multiply(float (&c)[4], const Fragment<T, Side::kLeft>& left,
                        const Fragment<T, Side::kRight>& right, int half, bool allow_tf32) {
  if constexpr (sizeof(T) == 2) {
    mma<T>(c, left.matrices, {right.matrices[2 * half], right.matrices[2 * half + 1]});
  } else {
    // The tensor cores truncate their sums, which over a long row drifts past float32 accuracy. So
    // they sum only this short part.
    float part[4] = {};
    BS_UNROLL
    for (int k = 0; k < 2; ++k) {
      const float2 top = left.matrices[2 * k], bottom = left.matrices[2 * k + 1];
      const float2 column = right.matrices[2 * half + k];
      const Split<4> a({top.x, bottom.x, top.y, bottom.y});
      const Split<2> b({column.x, column.y});
      if (!allow_tf32) {
        mma<T>(part, a.low, b.high);
        mma<T>(part, a.high, b.low);
      }
      mma<T>(part, a.high, b.high);
    }
    BS_UNROLL
    for (int i = 0; i < 4; ++i) c[i] += part[i];
  }
}

// A warp's [16, kColumns] of float32.
template <int kColumns>
struct Sums {
  float at[kColumns / 8][4] = {};

  // Adds `left` times the fragments right(column), for the first `columns` columns.
  template <class T, class Right>
  BS_DEVICE void add(const Fragment<T, Side::kLeft>& left, int columns, bool allow_tf32,
                     Right right) {
    BS_UNROLL
    for (int n = 0; n < kColumns / 8; n += 2) {
      if (8 * n >= columns) break;
      const Fragment<T, Side::kRight> fragment = right(8 * n);
      multiply(at[n], left, fragment, 0, allow_tf32);
      if (8 * n + 8 < columns) multiply(at[n + 1], left, fragment, 1, allow_tf32);
    }
  }

  // The 16 columns from `first` on, as a factor of the next product.
  template <class T>
  BS_DEVICE Fragment<T, Side::kLeft> as_left(int first) const {
    Fragment<T, Side::kLeft> left;
    BS_UNROLL
    for (int m = 0; m < 4; ++m) {
      const float* pair = at[first / 8 + m / 2] + m % 2 * 2;
      if constexpr (sizeof(T) == 2) {
        left.matrices[m] = pack<T>(pair[0], pair[1]);
      } else {
        left.matrices[m] = {pair[0], pair[1]};
      }
    }
    return left;
  }

  // Calls visit(row, column, value) for this lane's values in the first `columns` columns.
  template <class Visit>
  BS_DEVICE void for_each(int columns, Visit visit) {
    BS_UNROLL
    for (int n = 0; n < kColumns / 8; ++n) {
      if (8 * n >= columns) break;
      BS_UNROLL
      for (int i = 0; i < 4; ++i)
        visit(lane_row() + i / 2 * 8, 8 * n + lane_column() + i % 2, at[n][i]);
    }
  }
};

// Combines a value over groups of kLanes adjacent lanes, and leaves the result in each.
template <int kLanes, class Combine>
BS_DEVICE float across_lanes(float x, Combine combine) {
  BS_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) x = combine(x, shuffle_xor(x, distance));
  return x;
}

template <int kLanes>
BS_DEVICE float sum_of_lanes(float x) {
  return across_lanes<kLanes>(x, [](float a, float b) { return a + b; });
}

// Passes over NaN.
template <int kLanes>
BS_DEVICE float max_of_lanes(float x) {
  return across_lanes<kLanes>(x, [](float a, float b) { return fmaxf(a, b); });
}

}  // namespace blocksparse::cuda
