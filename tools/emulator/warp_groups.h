// Hopper's products, which four warps make together and in the background.
#pragma once

#include "emulator/threads.h"
#include "kernels/common/core/types.h"

namespace emulator {

struct GroupProduct {
  blocksparse::DType dtype;
  int columns;
  bool adds;
  float* c;
  const uint32_t* held;  // the left operand, if it has no descriptor; the right is then transposed
  uint64_t left, right;
};

// Each warp computes its rows at once, but its sums are NaN until it waits for them.
void wgmma(GroupProduct product, Site site);
void open_batch(Site site = {});
void close_batch(Site site = {});
void wait_for_batches(Site site = {});

void reset_warp_groups();
// For a thread block whose warps have all reached a barrier, or their end.
void require_same_products(int warps, bool has_ended);

}  // namespace emulator
