// The shared memory of the fused kernels, and the products that they make from it.
#pragma once

#include "kernels/cuda/products.h"
#include "kernels/cuda/segments.h"
#include "kernels/cuda/variants.h"
#include "kernels/cuda/view.h"

namespace blocksparse::cuda {

enum class Pass { kForward, kQueryGrad, kKeyGrad, kBiasGrad };

// The gathered rows of a stage, from some row on.
struct Slice {
  int stage, first_row = 0;
};

// Each pass has one or two tiles of its own rows, and two stages of two tiles of gathered rows. In
// both pairs, the first is of q or k, and the second of the output's gradient or v.
template <class Variant, Pass kPass>
struct AttentionTiles : Variant {
  using T = typename Variant::T;
  using Variant::kSize;
  static constexpr int kRowBytes = kSize * sizeof(T);
  static constexpr bool kBackward = kPass != Pass::kForward;
  static constexpr Owner kOwner = kPass == Pass::kKeyGrad ? Owner::kKeys : Owner::kQueries;
  using Operand = Tile<kRowBytes>;

  // The largest tiles that fit 99 KB and the registers:
  //
  //   bytes in a row     128       256       512       1,024
  //   forward            64 x 64   64 x 64   64 x 32   32 x 16     own x gathered
  //   backward           64 x 64   64 x 32   64 x 16   16 x 16
  static constexpr int kOwn = kRowBytes < 1024 ? kGroupPositions : kBackward ? 16 : 32;
  static constexpr int kWidest = clamp((kBackward ? 8192 : 16384) / kRowBytes, 16, 64);
  // With options, two passes have registers for half as many scores. Most still gather as many
  // rows, and take them in two slices.
  static constexpr bool kHalves = !Variant::kPlain && sizeof(T) == 2 && kSize <= 128 &&
                                  (kPass == Pass::kForward || kPass == Pass::kKeyGrad);
  static constexpr int kWidth = kHalves ? kWidest / 2 : kWidest;
  static constexpr int kGathered = kWidth == 16 ? kWidth : kWidest;
  static constexpr int kGatheredUnits = kGathered / kUnitRows, kUnits = kWidth / kUnitRows;
  static constexpr int kPieces = kGroupPositions / kOwn;  // thread blocks for one group
  static constexpr int kWarps = kOwn / 16, kThreads = 32 * kWarps;

  // Own rows stay in registers if those have room. Their tiles then only borrow the second stage.
  // With options, the forward pass at size 64 has none: three thread blocks share the registers.
  static constexpr bool kHoldsOwn =
      sizeof(T) == 2 &&
      (kPass == Pass::kForward ? kSize == 128 || Variant::kPlain
                               : kPass == Pass::kQueryGrad && kSize == 64 && Variant::kPlainScores);

  static constexpr int kStatisticsBytes =
      kPass == Pass::kKeyGrad ? kGathered * sizeof(QueryStatistics) : 0;
  static constexpr int kStageBytes = 2 * kGathered * kRowBytes + kStatisticsBytes;
  static constexpr int kOwnOffset = (kHoldsOwn ? 1 : 2) * kStageBytes;
  static constexpr int kRingOffset =
      2 * kStageBytes + (kHoldsOwn ? 0 : (kBackward ? 2 : 1) * kOwn * kRowBytes);
  static constexpr int kRangesOffset = kRingOffset + Pipeline<kGatheredUnits>::kBytes;
  static constexpr int kBytes = kRangesOffset + kWarps * sizeof(IdRange);
  static_assert(kBytes <= kMaxSharedBytes && kStageBytes % kSpanBytes == 0);

  static BS_DEVICE Operand gathered(Slice slice, int which) {
    return Operand{shared_address(slice.stage * kStageBytes)}.from(which * kGathered +
                                                                   slice.first_row);
  }
  static BS_DEVICE int statistics(Slice slice, int row) {
    return gathered({slice.stage}, 2).base + (slice.first_row + row) * sizeof(QueryStatistics);
  }
  // This warp's 16 rows, which no other warp touches.
  static BS_DEVICE Operand own(int which) {
    return Operand{shared_address(kOwnOffset)}.from(which * kOwn + 16 * warp_index());
  }

  // Starts to fill an own tile, a quad to a row. rows_of(slot) gives the Rows that hold a slot.
  template <class RowsOf>
  static BS_DEVICE void copy_own(int which, const LaneSlots& slots, bool is_copyable,
                                 RowsOf rows_of) {
    constexpr int kQuadBytes = 4 * kChunkBytes, kElementBytes = sizeof(T);
    const int own_byte = index_in_quad() * kChunkBytes;
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Slot& slot = slots.at[half];
      const Rows rows = rows_of(slot);
      const Elements first = known_as<T>(rows.at(slot.row));
      const int size = slot.exists ? rows.size : 0;
      if (is_copyable) {
        const auto place = own(which).place(quad_index(), own_byte);
        BS_UNROLL
        for (int byte = 0; byte < kRowBytes; byte += kQuadBytes) {
          copy_async<kChunkBytes>(place.moved(8 * half, byte),
                                  static_cast<const char*>(first.data) + own_byte + byte,
                                  own_byte + byte < size * kElementBytes);
        }
      } else {
        BS_NO_UNROLL
        for (int byte = own_byte; byte < kRowBytes; byte += kQuadBytes) {
          convert_chunk<T>(own(which).address(8 * half + quad_index(), byte),
                           first + byte / kElementBytes, size - byte / kElementBytes);
        }
      }
    }
  }

  // An own tile as the left factor of a product. Make it between the pipeline's `begin` and `run`.
  class OwnRows {
   public:
    BS_DEVICE OwnRows(int which, int size) : which_(which), size_(size) {
      if constexpr (kHoldsOwn) {
        wait_for_copies();
        sync_warp();
        BS_UNROLL
        for (int k = 0; k < kSize; k += kDepth<T>)
          held_[k / kDepth<T>] = load_left<T, Depth::kAlongRows>(own(which), 0, k);
      }
    }

    // Their dot products with the live rows of the gathered tile that goes with them; else 0.
    BS_DEVICE Sums<kWidth> dots(Slice slice, const View<kUnits>& view) const {
      constexpr int kSpan = kSpanBytes / sizeof(T);
      Sums<kWidth> sums;
      with_live_units(view, size_, kSize, [&](auto is_live, int size) {
        BS_UNROLL_BY(sizeof(T) == 2 ? kSize / kSpan : 1)  // products of floats are long
        for (int first = 0; first < kSize; first += kSpan) {
          const Operand left = own(which_).from(0, first * sizeof(T));
          const Operand right = gathered(slice, which_).from(0, first * sizeof(T));
          constexpr bool kSkips = !std::is_same_v<decltype(is_live), AllUnits>;
          constexpr int kPairs = kSkips && kBackward && sizeof(T) == 2 ? 2 : 1;
          add_product<T, kSpan, kPairs>(
              sums, size - first, is_live,
              [&](int k) {
                if constexpr (kHoldsOwn)
                  return held_[(first + k) / kDepth<T>];
                else
                  return load_left<T, Depth::kAlongRows>(left, 0, k);
              },
              [&](int row, int k) { return load_rights<T, Depth::kAlongRows>(right, row, k); });
        }
      });
      return sums;
    }

   private:
    int which_, size_;
    Left<T> held_[kHoldsOwn ? kSize / kDepth<T> : 1];
  };

  // sums += weights times the live rows of `tile`, which has `columns` that are not 0.
  template <int kColumns>
  static BS_DEVICE void accumulate(Sums<kColumns>& sums, const Sums<kWidth>& weights, Operand tile,
                                   int columns, const View<kUnits>& view) {
    with_live_units(view, columns, kColumns, [&](auto is_live, int size) {
      add_weighted_rows<T>(sums, weights, tile, is_live, size);
    });
  }

  // Hands the sums out in pieces, for wide stores: calls visit(half, column, Eight) for those of
  // this lane's rows that start before `columns`. It takes over the tiles' memory, so the pipeline
  // must have ended.
  template <int kColumns, class Visit>
  static BS_DEVICE void for_each_piece(const Sums<kColumns>& sums, int columns, Visit visit) {
    constexpr int kStaged = kSpanBytes / sizeof(float), kBytes = sizeof(float);
    const auto staged = Tile<kSpanBytes>{shared_address(0)}.from(16 * warp_index());
    const auto pairs = staged.place(quad_index(), 2 * index_in_quad() * kBytes);
    const auto eights = staged.place(quad_index(), 8 * index_in_quad() * kBytes);
    BS_UNROLL
    for (int first = 0; first < kColumns; first += kStaged) {
      sync_warp();
      BS_UNROLL
      for (int i = 0; i < kStaged / 4; ++i) {
        const int unit = first / 8 + i / 2, half = i % 2;
        store_shared(pairs.moved(8 * half, i / 2 * 8 * kBytes),
                     float2{sums[Cell{unit, half, 0}], sums[Cell{unit, half, 1}]});
      }
      sync_warp();
      BS_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Eight x = decode_floats(load_shared<uint4>(eights.moved(8 * half, 0)),
                                      load_shared<uint4>(eights.moved(8 * half, kChunkBytes)));
        const int column = first + 8 * index_in_quad();
        if (column < columns) visit(half, column, x);
      }
    }
  }

 private:
  // Calls multiply(is_live, size). If there is little to leave out, both are constants.
  template <class Multiply>
  static BS_DEVICE void with_live_units(const View<kUnits>& view, int size, int most,
                                        Multiply multiply) {
    if constexpr (sizeof(T) == 2) {
      if (view.live == view.kAllCells && 2 * size > most) return multiply(AllUnits{}, most);
    }
    multiply([&](int unit) { return view.is_live(unit); }, size);
  }
};

}  // namespace blocksparse::cuda
