// The loop of every kernel that multiplies: it gathers units into one tile while it works on
// another.
#pragma once

#include "kernels/cuda/primitives/tile.h"

namespace blocksparse::cuda {

// Eight adjacent positions that a step gathers. All 0 past the end, and for a bad table entry.
struct alignas(16) Unit {
  int row;         // of the first, in its tensor
  uint32_t flags;  // bit n says that position n exists; the bits from 8 on are the kernel's own
  int position;    // of the first, in the layout
  uint32_t entry;  // what the table knows it by

  BS_DEVICE uint32_t existing() const { return flags & 0xff; }
};

// The bits of a unit's first `count` positions, for any count.
BS_DEVICE uint32_t first_rows(int count) {
  return count <= 0 ? 0 : (1u << (count < kUnitRows ? count : kUnitRows)) - 1;
}

// Tables are read ahead, for several steps at once and by a thread for each unit, into a ring in
// shared memory. So only one step in kBatchSteps pays for their checks and their latency.
template <int kUnits, int kBatchSteps = 8>
class Pipeline {
 public:
  static constexpr int kBytes = 2 * kBatchSteps * kUnits * sizeof(Unit);

  BS_DEVICE explicit Pipeline(int ring_offset) : ring_(shared_address(ring_offset)) {}

  static BS_DEVICE int steps_for(uint32_t units) { return (units + kUnits - 1) / kUnits; }

  BS_DEVICE Unit unit(int step, int n) const { return load_shared<Unit>(address(step, n)); }

  // describe(n) gives the n-th Unit of all steps, for any n. start(step, stage) starts the copies
  // into one of the two stages.
  template <class Describe, class Start>
  BS_DEVICE void begin(Describe describe, Start start) const {
    describe_batch(0, describe);
    sync_threads();
    start(0, 0);
  }

  // After `begin`, runs compute(step, stage) for each step. At the end, no thread uses the tiles or
  // the ring any more.
  template <class Describe, class Start, class Compute>
  BS_DEVICE void run(int steps, Describe describe, Start start, Compute compute) const {
    BS_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      // One barrier serves both ways: this stage has arrived, and the other is no longer read.
      wait_for_copies();
      sync_threads();
      copy_ahead(step, steps, start);
      describe_ahead(step, steps, describe);
      sync_warp();  // lanes part ways in both
      compute(step, step & 1);
    }
    end();
  }

  // The parts of `run`, for a loop that puts them between its own work.
  template <class Start>
  BS_DEVICE void copy_ahead(int step, int steps, Start start) const {
    if (step + 1 < steps) start(step + 1, ~step & 1);
  }
  template <class Describe>
  BS_DEVICE void describe_ahead(int step, int steps, Describe describe) const {
    if ((step + 2) % kBatchSteps == 0 && step + 2 < steps) describe_batch(step + 2, describe);
  }
  static BS_DEVICE void end() {
    wait_for_copies();  // those of `begin`, if there is no step
    sync_threads();
  }

 private:
  BS_DEVICE int address(int step, int n) const {
    return ring_ + ((step & (2 * kBatchSteps - 1)) * kUnits + n) * static_cast<int>(sizeof(Unit));
  }

  template <class Describe>
  BS_DEVICE void describe_batch(int first_step, Describe describe) const {
    const int n = opaque(thread_index());
    if (n < kBatchSteps * kUnits)
      store_shared(address(first_step, n), describe(first_step * kUnits + n));
  }

  int ring_;
};

}  // namespace blocksparse::cuda
