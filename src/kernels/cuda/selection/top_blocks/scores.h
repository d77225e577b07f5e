// The scores by which `top_blocks` ranks: the mean of a row's queries times that of a block's keys.
#pragma once

#include "kernels/common/sparsity/document.h"
#include "kernels/common/sparsity/top_blocks.h"
#include "kernels/cuda/primitives/four.h"
#include "kernels/cuda/primitives/ptx.h"
#include "kernels/cuda/run.h"

namespace blocksparse::cuda::top_blocks {

// A lane reads and writes a *run* of adjacent blocks at once.
constexpr int kRunBlocks = 4;
static_assert(kBinAlignment % kRunBlocks == 0);

// Here and in Scores, blocks are counted by their bins.
struct KeyMeans {
  float* values;           // [batch, kv_heads, size, blocks]
  uint8_t* has_keys;       // [batch, blocks]
  SegmentRange* segments;  // [batch, blocks], or null without segments
  int size, blocks;        // multiples of 8, filled up with zeros

  // Key heads are counted through all samples.
  BS_DEVICE float* at(int64_t head, int column, int block) const {
    return values + (head * size + column) * blocks + block;
  }
};

// Of some adjacent rows of ids, in every sample and head. Only a row's candidates have one.
struct Scores {
  float* values;  // [batch, heads, rows, blocks]
  int first_row, rows, blocks;

  BS_DEVICE float* of(const Selection& wanted, HeadTask task, int row) const {
    return values + ((task.sample * wanted.heads + task.head) * rows + row - first_row) * blocks;
  }
  BS_INLINE int end_row() const { return first_row + rows; }
};

KeyMeans average_keys(const TopBlocks& top, const Stream& stream);
void find_scores(const TopBlocks& top, const KeyMeans& means, const Scores& scores,
                 const Stream& stream);

}  // namespace blocksparse::cuda::top_blocks
