// A warp's two shapes of product: of two tiles, and of its own sums with a tile.
//
// Both can leave out units. If the arguments are constants that leave none out, a product compiles
// to one run of loads and multiplications, with no branch.
#pragma once

#include "kernels/cuda/primitives/fragment.h"
#include "kernels/cuda/primitives/sums.h"

namespace blocksparse::cuda {

struct AllUnits {
  BS_DEVICE constexpr bool operator()(int) const { return true; }
};

// sums += left right, over `depth` from 1 to kMostDepth, in the units of columns that are live.
// left(k) gives a Left and rights(column, k) a RightPair, from the depth k on.
// It takes kPairs such pairs at a time: one lets most multiplications overlap, and more need fewer
// branches around the units.
template <class T, int kMostDepth, int kPairs = 1, int kColumns, class IsLive, class LoadLeft,
          class LoadRights>
BS_DEVICE void add_product(Sums<kColumns>& sums, int depth, IsLive is_live, LoadLeft left,
                           LoadRights rights) {
  BS_UNROLL
  for (int first = 0; first < kMostDepth; first += 2 * kPairs * kDepth<T>) {
    if (first > 0 && first >= depth) break;
    Left<T> lefts[2 * kPairs];
    BS_UNROLL
    for (int n = 0; n < 2 * kPairs; ++n) lefts[n] = left(first + n * kDepth<T>);
    BS_UNROLL
    for (int unit = 0; unit < sums.kUnits; ++unit) {
      if (!is_live(unit)) continue;
      BS_UNROLL
      for (int n = 0; n < 2 * kPairs; n += 2) {
        const int k = first + n * kDepth<T>;
        const RightPair<T> right = rights(8 * unit, k);
        if (n == 0 || k < depth) multiply(sums.at[unit], lefts[n], right.at[0]);
        if (k + kDepth<T> < depth) multiply(sums.at[unit], lefts[n + 1], right.at[1]);
      }
    }
  }
}

// kUnits units of `weights`, from `first` on, as a left operand in 16 bits.
template <class T, int kUnits, int kWidth>
BS_DEVICE Operand<T, 2 * kUnits> as_left(const Sums<kWidth>& weights, int first) {
  uint32_t packed[2 * kUnits];
  BS_UNROLL
  for (int i = 0; i < 2 * kUnits; ++i)
    packed[i] =
        pack<T>(weights[Cell{first + i / 2, i % 2, 0}], weights[Cell{first + i / 2, i % 2, 1}]);
  return Operand<T, 2 * kUnits>::of(packed);
}

// sums += kUnits units of `weights`, from `first` on, times those of the tile's rows.
template <class T, int kUnits, int kColumns, int kWidth, class From>
BS_DEVICE void add_weighted_units(Sums<kColumns>& sums, const Sums<kWidth>& weights, int first,
                                  From tile, int columns) {
  const int row = first * kUnitRows;
  if constexpr (sizeof(T) == 2) {
    const auto left = as_left<T, kUnits>(weights, first);
    constexpr int kAtOnce = 4 / kUnits;  // units of columns in a load
    BS_UNROLL
    for (int n = 0; n < sums.kUnits; n += kAtOnce) {
      if (8 * n >= columns) break;
      const Matrices m = load_matrices_at<kUnits, true>(tile, row, n * kChunkBytes);
      BS_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        multiply(sums.at[n + i], left, Operand<T, kUnits>::of(m.at + i * kUnits));
    }
  } else {
    // TF32 wants the depths t and t + 4 from a lane that holds 2 t and 2 t + 1. A sum does not mind
    // the order, so the right operand follows the lane's.
    static_assert(kUnits == 1);
    uint32_t held[4];
    BS_UNROLL
    for (int i = 0; i < 4; ++i) held[i] = bits_of_float(weights[Cell{first, i % 2, i / 2}]);
    const auto left = Left<T>::of(held);
    const auto place = tile.place(2 * index_in_quad(), quad_index() * sizeof(T));
    BS_UNROLL
    for (int n = 0; n < sums.kUnits; ++n) {
      if (n % 4 == 0 && 8 * n >= columns) break;
      const uint32_t pair[] = {load_shared<uint32_t>(place.moved(row, 8 * n * sizeof(T))),
                               load_shared<uint32_t>(place.moved(row + 1, 8 * n * sizeof(T)))};
      multiply(sums.at[n], left, Right<T>::of(pair));
    }
  }
}

// sums += weights times the tile's live units of rows, in about the first `columns` columns.
template <class T, int kColumns, int kWidth, class From, class IsLive>
BS_DEVICE void add_weighted_rows(Sums<kColumns>& sums, const Sums<kWidth>& weights, From tile,
                                 IsLive is_live, int columns) {
  constexpr int kUnits = std::is_same_v<IsLive, AllUnits> ? kDepth<T> / kUnitRows : 1;
  BS_UNROLL
  for (int unit = 0; unit < weights.kUnits; unit += kUnits) {
    if (is_live(unit)) add_weighted_units<T, kUnits>(sums, weights, unit, tile, columns);
  }
}

}  // namespace blocksparse::cuda
