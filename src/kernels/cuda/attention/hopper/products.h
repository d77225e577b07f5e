// The products of the fused kernels with `wgmma`: the four warps multiply together, and in the
// background. So no warp can leave out a unit, and one that does not see it gives it weights of 0.
#pragma once

#include "kernels/cuda/attention/hopper/descriptor.h"
#include "kernels/cuda/attention/hopper/ptx.h"
#include "kernels/cuda/attention/walk/tiles.h"

namespace blocksparse::cuda::hopper {

template <class Tiles>
class Products {
 public:
  using Scores = Sums<Tiles::kWidth>;
  using Dots = Scores[Tiles::kOwnTiles];

  // Columns past the sizes are zeros in the tiles.
  BS_DEVICE explicit Products(const Attention&) {}

  // Each thread calls this between the arrival of its copies and the barrier.
  static BS_DEVICE void publish_copies() { publish_shared(); }

  // Starts the dot products of each own tile with the gathered tile that goes with it. The own rows
  // stay in shared memory, since ptxas 13.0 has overwritten registers that held them across steps.
  BS_DEVICE void start_dots(Dots& dots, Slice slice) const {
    open_batch();
    BS_UNROLL
    for (int which = 0; which < Tiles::kOwnTiles; ++which) {
      const Operand own(Tiles::own_tile(which).base), gathered(Tiles::gathered(slice, which).base);
      wgmma<T, false>(dots[which].at, own.at(0, 0), gathered.at(0, 0));
      BS_UNROLL
      for (int byte = kDepthBytes; byte < Tiles::kSize * kBytes; byte += kDepthBytes)
        wgmma<T, true>(dots[which].at, own.at(0, byte), gathered.at(0, byte));
    }
    close_batch();
  }

  // Starts sums += weights times the rows of `tile`.
  template <int kColumns>
  static BS_DEVICE void accumulate(Sums<kColumns>& sums, const Scores& weights,
                                   typename Tiles::Operand tile, int, const View<Tiles::kUnits>&) {
    constexpr int kSteps = Tiles::kWidth / kDepth<T>;
    Left<T> lefts[kSteps];
    BS_UNROLL
    for (int n = 0; n < kSteps; ++n) {
      lefts[n] = as_left<T, 2>(weights, 2 * n);
      for (uint32_t& word : lefts[n].words) pin(word);
    }
    pin_all(sums);
    open_batch();
    BS_UNROLL
    for (int n = 0; n < kSteps; ++n)
      wgmma<T>(sums.at, lefts[n].words, Operand(tile.base).at(n * kDepth<T>, 0));
    close_batch();
  }

  // Waits for all products, whose results these are.
  template <class... Results>
  static BS_DEVICE void finish(Results&... results) {
    wait_for_batches();
    (pin_all(results), ...);
  }

 private:
  using T = typename Tiles::T;
  using Operand = Descriptor<Tiles::kRowBytes>;
  static constexpr int kBytes = sizeof(T), kDepthBytes = kDepth<T> * kBytes;

  template <int kColumns>
  static BS_DEVICE void pin_all(Sums<kColumns>& sums) {
    sums.for_each_cell([&](Cell cell) { pin(sums[cell]); });
  }
  static BS_DEVICE void pin_all(Dots& dots) {
    for (Scores& scores : dots) pin_all(scores);
  }
};

}  // namespace blocksparse::cuda::hopper
