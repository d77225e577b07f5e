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

// Calls visit(row, column) for this thread's share of a tile's runs of kWidth elements.
template <int kThreads, int kColumns, int kWidth, class Visit>
BS_DEVICE void for_each_run(int rows, Visit visit) {
  constexpr int kPerRow = kColumns / kWidth;
  static_assert(kThreads % kPerRow == 0);
  const int column = thread_index() % kPerRow * kWidth;
  BS_NO_UNROLL
  for (int row = thread_index() / kPerRow; row < rows; row += kThreads / kPerRow) {
    visit(row, column);
  }
}

// A tensor that tiles are filled from. `row_size` elements lie between the starts of its pieces'
// rows.
struct Source {
  Elements elements;
  int64_t row_size;

  template <class T>
  BS_DEVICE bool is_copyable() const {
    return elements.dtype == kDTypeOf<T> && is_aligned(elements.data) &&
           row_size * sizeof(T) % 16 == 0;
  }
};

// Where a run of a tile lies in its tensor, and how many elements exist from there on.
struct Run {
  int64_t offset;
  int count;
};

// Starts to fill the first `rows` rows from locate(row, column), with 0 for what does not exist.
template <int kThreads, class Target, class Locate>
BS_DEVICE void fill(Target tile, int rows, Source source, Locate locate) {
  using T = typename Target::T;
  constexpr int kChunk = Target::kChunk;
  if (source.is_copyable<T>()) {
    const T* elements = static_cast<const T*>(source.elements.data);
    for_each_run<kThreads, Target::kColumns, kChunk>(rows, [&](int row, int column) {
      const Run run = locate(row, column);
      copy_async(tile.offset(row, column), elements + (run.count > 0 ? run.offset : 0),
                 clamp(run.count, 0, kChunk) * sizeof(T));
    });
  } else {
    for_each_run<kThreads, Target::kColumns, kChunk>(rows, [&](int row, int column) {
      const Run run = locate(row, column);
      const Eight x = load({source.elements + (run.count > 0 ? run.offset : 0),
                            static_cast<int>(clamp(run.count, 0, kChunk))});
      store_shared(tile.offset(row, column), encode(x, 0, kDTypeOf<T>));
    });
  }
}

// Writes the first `rows` rows of a float tile to locate(row, column), in the target's type.
template <int kThreads, int kColumns, class Locate>
BS_DEVICE void drain(Tile<float, kColumns> tile, int rows, Elements target, Locate locate) {
  for_each_run<kThreads, kColumns, 8>(rows, [&](int row, int column) {
    const Eight x = decode_floats(load_shared<uint4>(tile.offset(row, column)),
                                  load_shared<uint4>(tile.offset(row, column + 4)));
    const Run run = locate(row, column);
    if (run.count > 0) store({target + run.offset, run.count}, x);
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
    if (step >= 0) compute(step, step & 1);
  }
}

}  // namespace blocksparse::cuda
