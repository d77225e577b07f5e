// Numbers a kernel's tasks as thread blocks, along the one grid axis that has room for them.
#pragma once

#include <algorithm>

#include "kernels/common/core/error.h"
#include "kernels/common/sparsity/layout.h"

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
  // samples, take so many first parts side by side, so that none begins a long one at the very end.
  int64_t last_heads = 1, first_parts = 0;
};

// The tasks of one launch. A pair is one head of one sample.
struct GridSlice {
  int64_t first_sample, first_head;
  Divisor heads, parts, last_pairs, later_parts;
  uint32_t early_pairs, first_parts;

  BS_INLINE HeadTask task(uint32_t index) const {
    uint32_t pair = parts.quotient(index), part = parts.remainder(index);
    if (pair >= early_pairs) {
      index -= early_pairs * parts.value();
      const uint32_t later = index - last_pairs.value() * first_parts;
      const bool is_first = static_cast<int>(later) < 0;
      pair = early_pairs + (is_first ? last_pairs.remainder(index) : later_parts.quotient(later));
      part = is_first ? last_pairs.quotient(index) : first_parts + later_parts.remainder(later);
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
      const int64_t last = std::min(grid.last_heads, pairs),
                    first = std::min(grid.first_parts, grid.parts);
      launch(GridSlice{sample, head, Divisor(heads), Divisor(grid.parts), Divisor(last),
                       Divisor(std::max<int64_t>(grid.parts - first, 1)),
                       static_cast<uint32_t>(last == 1 ? pairs : pairs - last),
                       static_cast<uint32_t>(first)},
             pairs * grid.parts);
    }
  }
}

}  // namespace blocksparse::cuda
