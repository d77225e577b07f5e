// The shared memory of the fused kernels.
#pragma once

#include "kernels/cuda/attention/variants.h"
#include "kernels/cuda/attention/walk/segments.h"
#include "kernels/cuda/attention/walk/view.h"
#include "kernels/cuda/primitives/products.h"

namespace blocksparse::cuda {

enum class Role { kForward, kQueryGrad, kKeyGrad, kBiasGrad };

// The gathered rows of a stage, from some row on.
struct Slice {
  int stage, first_row = 0;
};

// Each kernel has one or two tiles of its own rows, and two stages of two tiles of gathered rows.
// In both pairs, the first is of q or k, and the second of the output's gradient or v.
template <class Variant, Role kRole>
struct AttentionTiles : Variant {
  using T = typename Variant::T;
  using Variant::kOnHopper;
  using Variant::kSize;
  static constexpr int kRowBytes = (kSize + 63) / 64 * 64 * sizeof(T);
  static constexpr bool kBackward = kRole != Role::kForward;
  static constexpr int kOwnTiles = kBackward ? 2 : 1;
  static constexpr Owner kOwner = kRole == Role::kKeyGrad ? Owner::kKeys : Owner::kQueries;
  static constexpr bool kMayDecode = !kBackward && !kOnHopper && !Variant::kPlain;
  using Order = std::conditional_t<kOnHopper, SpanOrder, RowOrder>;
  using Operand = Tile<kRowBytes, Order>;

  // The largest tiles that fit 99 KB and the registers:
  //
  //   bytes in a row     128       256       512       1,024
  //   forward            64 x 64   64 x 64   64 x 32   32 x 16     own x gathered
  //   backward           64 x 64   64 x 32   64 x 16   16 x 16
  //
  // `wgmma` needs no registers for its right operand, so its common case always has 64 x 64.
  static constexpr int kOwn = kRowBytes < 1024 ? kGroupPositions : kBackward ? 16 : 32;
  static constexpr int kWidest = kOnHopper && Variant::kPlain ? 64
                                 : kOnHopper && kRole == Role::kKeyGrad && !Variant::kPlainScores
                                     ? 32
                                     : clamp((kBackward ? 8192 : 16384) / kRowBytes, 16, 64);
  // With options, three kernels have registers for half as many scores. Most still gather as many
  // rows, and take them in two slices.
  static constexpr bool kHalves =
      !kOnHopper && !Variant::kPlain && sizeof(T) == 2 && kSize <= 128 &&
      (kRole == Role::kBiasGrad ? kSize == 64 : kRole != Role::kQueryGrad);
  static constexpr int kWidth = kHalves ? kWidest / 2 : kWidest;
  static constexpr int kGathered = kWidth == 16 ? kWidth : kWidest;
  static constexpr int kGatheredUnits = kGathered / kUnitRows, kUnits = kWidth / kUnitRows;
  static constexpr int kPieces = kGroupPositions / kOwn;  // thread blocks for one group
  static constexpr int kWarps = kOwn / 16, kThreads = 32 * kWarps;

  // Own rows stay in registers if those have room. Their tiles then only borrow the second stage.
  // With options, the forward kernel at size 64 has none: three thread blocks share the registers.
  static constexpr bool kHoldsOwn =
      !kOnHopper && sizeof(T) == 2 &&
      (kRole == Role::kForward ? kSize == 128 || Variant::kPlain
                               : kRole == Role::kQueryGrad && kSize == 64 && Variant::kPlain);

  static constexpr int kStageBytes = 2 * kGathered * kRowBytes;
  static constexpr int kOwnOffset = (kHoldsOwn ? 1 : 2) * kStageBytes;
  static constexpr int kStatisticsOffset =
      2 * kStageBytes + (kHoldsOwn ? 0 : kOwnTiles * kOwn * kRowBytes);
  static constexpr int kRingOffset =
      kStatisticsOffset + (kRole == Role::kKeyGrad ? 2 * kGathered * sizeof(QueryStatistics) : 0);
  static constexpr int kRangesOffset = kRingOffset + Pipeline<kGatheredUnits>::kBytes;
  static constexpr int kBytes = kRangesOffset + (Variant::kPlain ? 0 : kWarps * sizeof(IdRange));
  static_assert(kBytes <= kMaxSharedBytes);

  static BS_DEVICE Operand gathered(Slice slice, int which) {
    return Operand{shared_address(slice.stage * kStageBytes)}.from(which * kGathered +
                                                                   slice.first_row);
  }
  static BS_DEVICE int statistics(Slice slice, int row) {
    return shared_address(kStatisticsOffset) +
           (slice.stage * kGathered + slice.first_row + row) * sizeof(QueryStatistics);
  }
  // Once the pipeline has ended.
  static BS_DEVICE int spare_word() { return shared_address(kRingOffset); }
  static BS_DEVICE Operand own_tile(int which) {
    return Operand{shared_address(kOwnOffset)}.from(which * kOwn);
  }
  // This warp's 16 rows, which no other warp writes.
  static BS_DEVICE Operand own(int which) { return own_tile(which).from(16 * warp_index()); }

  // Starts to fill an own tile, a quad to a row. rows_of(seat) gives the Rows that hold a seat.
  template <class RowsOf>
  static BS_DEVICE void copy_own(int which, const LaneSeats& seats, bool is_copyable,
                                 RowsOf rows_of) {
    constexpr int kQuadBytes = 4 * kChunkBytes, kElementBytes = sizeof(T);
    const int own_byte = index_in_quad() * kChunkBytes;
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Seat& seat = seats.at[half];
      const Rows rows = rows_of(seat);
      const Elements first = known_as<T>(rows.at(seat.row));
      const int size = seat.exists ? rows.size : 0;
      if (is_copyable) {
        // In SpanOrder, two adjacent rows would otherwise meet in the same half of the banks.
        const int swap = kOnHopper ? quad_index() % 2 * kQuadBytes : 0;
        const auto place = own(which).place(quad_index(), own_byte ^ swap);
        BS_UNROLL
        for (int byte = 0; byte < kRowBytes; byte += kQuadBytes) {
          const int from = own_byte + (byte ^ swap);
          copy_async<kChunkBytes>(place.moved(8 * half, byte),
                                  static_cast<const char*>(first.data) + from,
                                  from < size * kElementBytes);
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

  // Hands the sums out in pieces, for wide stores: calls visit(half, column, Eight) for those of
  // this lane's rows that start before `columns`. It takes over the tiles' memory, so the pipeline
  // must have ended.
  template <int kColumns, class Visit>
  static BS_DEVICE void for_each_piece(const Sums<kColumns>& sums, int columns, Visit visit) {
    const uint32_t thread = opaque(thread_index()), quad = thread % 32 / 4, in_quad = thread % 4;
    constexpr int kStaged = kSpanBytes / sizeof(float), kBytes = sizeof(float);
    const auto staged = Tile<kSpanBytes>{shared_address(0)}.from(16 * (thread / 32));
    const auto pairs = staged.place(quad, 2 * in_quad * kBytes);
    const auto eights = staged.place(quad, 8 * in_quad * kBytes);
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
        const int column = first + 8 * in_quad;
        if (column < columns) visit(half, column, x);
      }
    }
  }
};

}  // namespace blocksparse::cuda
