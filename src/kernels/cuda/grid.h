// Numbers a kernel's tasks as thread blocks, along the one grid axis that has room for them.
#pragma once

#include <algorithm>

#include "kernels/common/error.h"
#include "kernels/common/layout.h"

namespace blocksparse::cuda {

constexpr int64_t kMaxThreadBlocks = 0x7fffffff;

// Divides numbers below 2^31 by a multiplication, since a GPU has no instruction that divides.
class Divisor {
 public:
  explicit Divisor(uint32_t value) : value_(value), shift_(31) {
    while (uint64_t{1} << (shift_ - 31) < value) ++shift_;
    reciprocal_ = ceil_div(int64_t{1} << shift_, value);
  }

  BS_INLINE uint32_t value() const { return value_; }
  BS_INLINE uint32_t quotient(uint32_t x) const { return uint64_t{x} * reciprocal_ >> shift_; }
  BS_INLINE uint32_t remainder(uint32_t x) const { return x - quotient(x) * value_; }

 private:
  uint32_t value_, shift_, reciprocal_;
};

struct Grid {
  int64_t samples, heads, parts;
  // Heads go one after the other, which suits the caches. But so many last ones, counted over all
  // samples, take each part side by side, so that none begins a long first part at the very end.
  int64_t last_together = 1;
};

// The tasks of one launch.
struct GridSlice {
  int64_t first_sample, first_head;
  Divisor heads, parts, together;
  uint32_t alone;  // pairs of a sample and a head, before those

  BS_INLINE HeadTask task(uint32_t index) const {
    uint32_t pair = parts.quotient(index), part = parts.remainder(index);
    if (pair >= alone) {
      index -= alone * parts.value();
      pair = alone + together.remainder(index);
      part = together.quotient(index);
    }
    return {first_sample + heads.quotient(pair), first_head + heads.remainder(pair), part};
  }
};

// Calls launch(slice, its tasks) for slices of at most `most` tasks: whole samples, or else heads.
template <class Launch>
void for_each_slice(Grid grid, int64_t most, Launch launch) {
  if (grid.samples == 0 || grid.heads == 0 || grid.parts == 0) return;
  require(grid.parts <= most, "one head is too large for a GPU: it has ", grid.parts, " tasks");
  const int64_t most_heads = std::min(grid.heads, most / grid.parts);
  const int64_t most_samples = most / grid.parts / most_heads;
  for (int64_t sample = 0; sample < grid.samples; sample += most_samples) {
    for (int64_t head = 0; head < grid.heads; head += most_heads) {
      const int64_t heads = std::min(most_heads, grid.heads - head);
      const int64_t pairs = std::min(most_samples, grid.samples - sample) * heads;
      const int64_t together = std::min(grid.last_together, pairs);
      launch(GridSlice{sample, head, Divisor(heads), Divisor(grid.parts), Divisor(together),
                       static_cast<uint32_t>(pairs - together)},
             pairs * grid.parts);
    }
  }
}

}  // namespace blocksparse::cuda
