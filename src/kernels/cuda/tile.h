// Swizzled tiles in shared memory, which a thread block fills and empties together.
#pragma once

#include "kernels/cuda/piece.h"

namespace blocksparse::cuda {

BS_DEVICE int lane_index() { return thread_index() % 32; }
BS_DEVICE int warp_index() { return thread_index() / 32; }

template <class Element, int kColumnCount>
struct Tile {
  using T = Element;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kRowBytes = kColumns * sizeof(T);
  static constexpr int kChunk = 16 / sizeof(T);  // elements in 16 bytes
  static_assert(kRowBytes % 128 == 0, "the swizzle permutes the 8 chunks that span the banks");

  int base;

  // Permutes each row's chunks, so that no access in this file or in fragment.h has a bank
  // conflict.
  BS_DEVICE int offset(int row, int column) const {
    const int chunk = column / kChunk;
    // ldmatrix reads one chunk of 8 rows. Floats are read as two chunks of 4 adjacent rows or of 4
    // alternate rows, or as every second chunk of one row.
    const int flip =
        sizeof(T) == 2 ? row & 7 : ((row ^ (row >> 2 & 1)) & 3) << 1 | (chunk >> 3 & 1);
    return base + row * kRowBytes + (chunk ^ flip) * 16 + column % kChunk * sizeof(T);
  }
};

// Calls visit(row, column) for this thread's share of a tile's strips of kHeight x kWidth.
template <int kThreads, int kColumns, int kHeight, int kWidth, class Visit>
BS_DEVICE void for_each_strip(int rows, Visit visit) {
  constexpr int kPerRow = kColumns / kWidth;
  BS_NO_UNROLL
  for (unsigned at = thread_index(); at < static_cast<unsigned>(rows / kHeight * kPerRow);
       at += kThreads) {
    visit(at / kPerRow * kHeight, at % kPerRow * kWidth);
  }
}

// A tensor that tiles are filled from. Its rows are `stride` apart, and made of parts of `size`.
struct Source {
  Elements elements;
  int64_t stride, size;

  template <class T>
  BS_DEVICE bool is_copyable() const {
    return elements.dtype == kDTypeOf<T> && is_aligned(elements.data) && size * sizeof(T) % 16 == 0;
  }
};

// Where a strip of a tile starts in its tensor, and what exists from there on.
struct Strip {
  int64_t offset;
  uint32_t rows;  // a bit for each
  int columns;
};

// The bits of the first `count` rows, for any count.
BS_DEVICE uint32_t first_rows(int count) { return (1u << clamp(count, 0, 8)) - 1; }

// Starts to fill the first `rows` rows from locate(row, column), with 0 for what does not exist.
// A thread takes kHeight adjacent rows, which never span two blocks, for one lookup in a table.
template <int kThreads, int kHeight = 4, class Target, class Locate>
BS_DEVICE void fill(Target tile, int rows, Source source, Locate locate) {
  using T = typename Target::T;
  constexpr int kChunk = Target::kChunk;
  const bool is_copyable = source.is_copyable<T>();
  for_each_strip<kThreads, Target::kColumns, kHeight, kChunk>(rows, [&](int row, int column) {
    const Strip strip = locate(row, column);
    const int columns = clamp(strip.columns, 0, kChunk);
    const uint32_t existing = columns > 0 ? strip.rows : 0;
    if (is_copyable) {
      const T* first = static_cast<const T*>(source.elements.data);
      BS_UNROLL
      for (int r = 0; r < kHeight; ++r) {
        const bool exists = existing >> r & 1;
        copy_async(tile.offset(row + r, column),
                   exists ? first + strip.offset + r * source.stride : first,
                   exists ? columns * sizeof(T) : 0);
      }
    } else {
      BS_NO_UNROLL
      for (int r = 0; r < kHeight; ++r) {
        const Eight x = existing >> r & 1
                            ? load({source.elements + strip.offset + r * source.stride, columns})
                            : Eight{};
        store_shared(tile.offset(row + r, column), encode(x, 0, kDTypeOf<T>));
      }
    }
  });
}

// Writes the first `rows` rows of a float tile to locate(row, column), in the target's type.
template <int kThreads, int kColumns, class Locate>
BS_DEVICE void drain(Tile<float, kColumns> tile, int rows, Elements target, Locate locate) {
  for_each_strip<kThreads, kColumns, 1, 8>(rows, [&](int row, int column) {
    const Eight x = decode_floats(load_shared<uint4>(tile.offset(row, column)),
                                  load_shared<uint4>(tile.offset(row, column + 4)));
    const Strip strip = locate(row, column);
    if (strip.rows & 1 && strip.columns > 0) store({target + strip.offset, strip.columns}, x);
  });
}

// Runs compute(step, stage) for each step, while start(step + 1, the other stage) fills its tiles.
// One barrier a step serves both ways: this stage has arrived, and the other is no longer read.
template <class Start, class Compute>
BS_DEVICE void double_buffered(int steps, Start start, Compute compute) {
  BS_NO_UNROLL
  for (int step = -1; step < steps; ++step) {
    if (step >= 0) {
      wait_for_copies();
      sync_threads();
    }
    if (step + 1 < steps) start(step + 1, (step + 1) & 1);
    sync_warp();  // lanes part ways while they fill
    if (step >= 0) compute(step, step & 1);
  }
}

}  // namespace blocksparse::cuda
