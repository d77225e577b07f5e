// The shared memory of the fused kernels, and the two shapes of product that they make from it.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/view.h"

namespace blocksparse::cuda {

template <class T, int kSize, bool kBackward>
struct AttentionTiles {
  using Operand = Tile<T, kSize>;
  static constexpr int kRowBytes = Operand::kRowBytes;

  // The largest tiles that fit 99 KB and the registers:
  //
  //   bytes in a row     128       256       512       1,024
  //   forward            64 x 64   64 x 64   64 x 32   32 x 16     own x gathered
  //   backward           64 x 64   64 x 32   64 x 16   16 x 16
  static constexpr int kOwn = kRowBytes < 1024 ? kGroupPositions : kBackward ? 16 : 32;
  static constexpr int kGathered = clamp((kBackward ? 8192 : 16384) / kRowBytes, 16, 64);
  static constexpr int kPieces = kGroupPositions / kOwn;  // thread blocks for one group
  static constexpr int kThreads = 2 * kOwn;
  // Straight-line products need registers that wider sums do not leave.
  static constexpr bool kUnrolls = sizeof(T) == 2 && kSize <= (kBackward ? 64 : 128);

  static constexpr int kOwnBytes = (kBackward ? 2 : 1) * kOwn * kRowBytes;
  static constexpr int kStageBytes =
      kGathered * (2 * kRowBytes + (kBackward ? sizeof(QueryStatistics) : 0));
  static constexpr int kBytes = kOwnBytes + 2 * kStageBytes;
  static_assert(kBytes <= kMaxSharedBytes && kStageBytes % 128 == 0);

  bool allow_tf32;

  // `which` is 0 for q or k, and 1 for the output's gradient or v.
  static BS_DEVICE Operand own(int which) { return {which * kOwn * kRowBytes}; }
  static BS_DEVICE Operand gathered(int stage, int which) {
    return {kOwnBytes + stage * kStageBytes + which * kGathered * kRowBytes};
  }
  static BS_DEVICE int statistics(int stage, int row) {
    return gathered(stage, 2).base + row * sizeof(QueryStatistics);
  }

  // A row for which keep(slot) is false is left 0.
  template <class Keep = KeepAll>
  static BS_DEVICE void fill_own(int which, const Dense& dense, int64_t sample, int64_t head,
                                 const Group& group, Keep keep = {}) {
    fill<kThreads, 1>(own(which), kOwn, source_of(dense), [&](int row, int column) {
      const Slot slot = group.at(row);
      return strip_of(dense, sample, head + slot.head_step, slot.row, slot.exists && keep(slot),
                      column);
    });
  }

  static BS_DEVICE void fill_gathered(int step, int stage, const Dense& first, const Dense& second,
                                      int64_t sample, int64_t head, const Gather& gather) {
    BS_NO_UNROLL
    for (int which = 0; which < 2; ++which) {
      const Dense& dense = which ? second : first;
      fill<kThreads>(gathered(stage, which), kGathered, source_of(dense), [&](int row, int column) {
        return gather.strip(dense, sample, head, step * kGathered + row, column);
      });
    }
  }

  // The warp's own rows times the transposes of its live gathered rows, which are `depth` long.
  template <class Sight>
  BS_DEVICE Sums<kGathered> dots(int stage, int which, int depth, const Sight& view) const {
    Sums<kGathered> sums;
    with_bounds(view, depth, kSize, [&](int width, int depth, auto tile_row) {
      BS_UNROLL_BY(kUnrolls ? kSize / 16 : 1)
      for (int k = 0; k < kSize; k += 16) {
        if (k >= depth) break;
        const auto left = load_fragment<Side::kLeft, false>(own(which), 16 * warp_index(), k);
        sums.add(left, width, allow_tf32, [&](int first) {
          return load_fragment<Side::kRight, false>(
              gathered(stage, which),
              [&](int outer, int along) { return Corner{tile_row(first + outer), k + along}; });
        });
      }
    });
    return sums;
  }

  // sums += weights times the live gathered rows, from `first_column` to `size` of them.
  template <int kColumns, class Sight>
  BS_DEVICE void accumulate(Sums<kColumns>& sums, const Sums<kGathered>& weights, int stage,
                            int which, int first_column, int size, const Sight& view) const {
    with_bounds(view, clamp(size - first_column, 0, kColumns), kColumns,
                [&](int width, int columns, auto tile_row) {
                  BS_UNROLL
                  for (int k = 0; k < kGathered; k += 16) {
                    if (k >= width) break;
                    sums.add(weights.template as_left<T>(k), columns, allow_tf32, [&](int first) {
                      return load_fragment<Side::kRight, true>(
                          gathered(stage, which), [&](int outer, int along) {
                            return Corner{tile_row(k + along), first_column + first + outer};
                          });
                    });
                  }
                });
  }

  // Writes value(half, sum) to the group's rows of `dense`. It takes over the tiles' memory.
  template <int kColumns, class Value>
  static BS_DEVICE void write(const Sums<kColumns>& sums, const Dense& dense, int64_t sample,
                              int64_t head, int first_column, const Group& group, Value value) {
    const Tile<float, 64> staged{0};
    wait_for_copies();
    BS_UNROLL
    for (int part = 0; part < kColumns; part += 64) {
      if (first_column + part >= dense.size) break;
      sync_threads();
      BS_UNROLL
      for (int at = 0; at < 16; ++at) {
        const int half = at % 2, column = at / 2 * 8;
        const float* pair = sums.at[(part + column) / 8] + 2 * half;
        store_shared(
            staged.offset(16 * warp_index() + 8 * half + lane_row(), column + lane_column()),
            float2{value(half, pair[0]), value(half, pair[1])});
      }
      sync_threads();
      drain<kThreads>(staged, kOwn, dense.elements, [&](int row, int column) {
        const Slot slot = group.at(row);
        return strip_of(dense, sample, head + slot.head_step, slot.row, slot.exists,
                        first_column + part + column);
      });
    }
  }

 private:
  // Calls body(gathered rows, size, their rows in the tile). The common case gets a copy whose
  // bounds are constants, so that its loads and products form one run of code with no branch.
  template <class Sight, class Body>
  static BS_DEVICE void with_bounds(const Sight& view, int size, int full_size, Body body) {
    if constexpr (kUnrolls) {
      if (view.units() == kGathered / 8 && size == full_size)
        return body(kGathered, full_size, [](int row) { return row; });
    }
    body(8 * view.units(), size, [&](int row) { return view.tile_row(row / 8); });
  }
};

// Calls launch(a value of the element type, the head-size bucket as a constant).
template <class Launch>
void with_type_and_size(const Attention& op, Launch launch) {
  const int64_t size = std::max(op.k.size, op.v.size);
  require(size <= 256, "on a GPU the head sizes must be at most 256, got ", size);
  with_type(op.q.elements.dtype, [&](auto type) {
    if (size <= 64) return launch(type, std::integral_constant<int, 64>{});
    if (size <= 128) return launch(type, std::integral_constant<int, 128>{});
    launch(type, std::integral_constant<int, 256>{});
  });
}

}  // namespace blocksparse::cuda
