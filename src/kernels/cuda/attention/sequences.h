// Prepares a fused kernel whose sequences need not fill their samples, with no wait for the device.
#pragma once

#include "kernels/common/attention/attention.h"
#include "kernels/cuda/attention/walk/group.h"
#include "kernels/cuda/run.h"

namespace blocksparse::cuda {

// A contiguous output [batch, rows, width].
struct Output {
  Elements elements;
  int64_t width;
  float padding = 0;  // its value in rows that belong to no sequence
};

// The groups that a kernel works on. Each thread block looks up its own.
struct Schedule {
  struct alignas(8) Item {
    int sequence, group;  // the sequence is negative in a spare item
  };

  const Item* listed;  // null if each sample takes every group
  int64_t items;       // for each sample

  // Whether the bounds are good. One more item says so, after the last.
  BS_DEVICE bool is_sound() const { return item(0, items).sequence >= 0; }

  BS_DEVICE Item item(int sample, int index) const {
    return listed ? load_global<Item>(listed + index) : Item{sample, index};
  }
};

// Also fills the rows of both outputs that the kernel will not write: padding, and with NaN a
// sample whose offsets or bounds are bad.
Schedule prepare_launch(const Attention& op, Owner owner, Output first, Output second,
                        const Stream& stream);

}  // namespace blocksparse::cuda
