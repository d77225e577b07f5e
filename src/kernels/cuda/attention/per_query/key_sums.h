// The gradients of keys and values in float32, while shares and chunks still add to them.
#pragma once

#include "kernels/cuda/attention/per_query/lists.h"

namespace blocksparse::cuda::per_query {

// A list's first share adds to its own sums, which last from chunk to chunk. Each later share
// writes others. Both have for each key a row of `width` for dk, before the scale, and then one for
// dv.
struct KeySums {
  float *of_lists, *of_later_shares;
  int width, block_size;

  BS_INLINE int per_block() const { return 2 * block_size * width; }
  BS_INLINE float* of(bool is_later_share, int64_t number) const {
    return (is_later_share ? of_later_shares : of_lists) + number * per_block();
  }
  BS_INLINE int index(int key, int which, int column) const {
    return (2 * key + which) * width + column;
  }
};

// Adds up each list's shares, in their order. After a key head's last chunk, writes its dk and dv.
void add_up_shares(const AttentionGrad& grad, const Chunk& chunk, const Lists& lists,
                   const KeySums& sums, const Stream& stream);

}  // namespace blocksparse::cuda::per_query
