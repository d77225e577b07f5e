// The products of the fused kernels with `mma.sync`: each warp multiplies alone, and leaves out the
// units that it does not see.
#pragma once

#include "kernels/cuda/attention/walk/tiles.h"

namespace blocksparse::cuda {

template <class Tiles>
class WarpProducts {
  using T = typename Tiles::T;
  using Operand = typename Tiles::Operand;
  using WarpView = View<Tiles::kUnits>;
  static constexpr int kSize = Tiles::kSize;

 public:
  using Scores = Sums<Tiles::kWidth>;
  using Dots = Scores[Tiles::kOwnTiles];

  // Make it between the start of the walk and its `run`.
  BS_DEVICE explicit WarpProducts(const Attention& op) : op_(op) {
    if constexpr (Tiles::kHoldsOwn) {
      wait_for_copies();
      sync_warp();
      BS_UNROLL
      for (int which = 0; which < Tiles::kOwnTiles; ++which) {
        BS_UNROLL
        for (int k = 0; k < kSize; k += kDepth<T>)
          held_[which][k / kDepth<T>] = load_left<T, Depth::kAlongRows>(Tiles::own(which), 0, k);
      }
    }
  }

  // Adds the dot products of each own tile with the live rows of the gathered one that goes with
  // it.
  BS_DEVICE void add_dots(Dots& dots, Slice slice, const WarpView& view) const {
    add_dots<0>(dots[0], op_.k.size, slice, view);
    if constexpr (Tiles::kBackward) add_dots<1>(dots[1], op_.v.size, slice, view);
  }

  // sums += weights times the live rows of `tile`, which has `columns` that are not 0.
  template <int kColumns>
  static BS_DEVICE void accumulate(Sums<kColumns>& sums, const Scores& weights, Operand tile,
                                   int columns, const WarpView& view) {
    with_live_units(view, columns, kColumns, [&](auto is_live, int size) {
      add_weighted_rows<T>(sums, weights, tile, is_live, size);
    });
  }

 private:
  template <int kWhich>
  BS_DEVICE void add_dots(Scores& sums, int head_size, Slice slice, const WarpView& view) const {
    constexpr int kSpan = kSpanBytes / sizeof(T);
    with_live_units(view, head_size, kSize, [&](auto is_live, int size) {
      BS_UNROLL_BY(sizeof(T) == 2 ? Tiles::kRowBytes / kSpanBytes
                                  : 1)  // products of floats are long
      for (int first = 0; first < kSize; first += kSpan) {
        if (first > 0 && first >= size) break;
        const Operand left = Tiles::own(kWhich).from(0, first * sizeof(T));
        const Operand right = Tiles::gathered(slice, kWhich).from(0, first * sizeof(T));
        constexpr bool kSkips = !std::is_same_v<decltype(is_live), AllUnits>;
        constexpr int kPairs =
            kSkips && Tiles::kBackward && sizeof(T) == 2 && kSize % kSpan == 0 ? 2 : 1;
        add_product<T, kSpan, kPairs>(
            sums, (kSize % kSpan != 0 && size > kSize ? kSize : size) - first, is_live,
            [&](int k) {
              if constexpr (Tiles::kHoldsOwn)
                return held_[kWhich][(first + k) / kDepth<T>];
              else
                return load_left<T, Depth::kAlongRows>(left, 0, k);
            },
            [&](int row, int k) { return load_rights<T, Depth::kAlongRows>(right, row, k); });
      }
    });
  }

  // Calls multiply(is_live, size). If there is little to leave out, both are constants.
  template <class Multiply>
  static BS_DEVICE void with_live_units(const WarpView& view, int size, int most,
                                        Multiply multiply) {
    if constexpr (sizeof(T) == 2) {
      if (view.live == view.kAllCells && 2 * size > most) return multiply(AllUnits{}, most);
    }
    multiply([&](int unit) { return view.is_live(unit); }, size);
  }

  const Attention& op_;
  Left<T> held_[Tiles::kOwnTiles][Tiles::kHoldsOwn ? kSize / kDepth<T> : 1];
};

}  // namespace blocksparse::cuda
