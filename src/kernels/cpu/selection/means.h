// The means that top_blocks compares: of the keys of each block, and of the queries of each row.
#pragma once

#include "kernels/common/sparsity/document.h"
#include "kernels/common/sparsity/top_blocks.h"
#include "kernels/cpu/micro/microkernels.h"
#include "kernels/cpu/runtime/executor.h"

namespace blocksparse::cpu {

// One worker's mean of rows of q or k, summed in their order.
class RowMean {
 public:
  RowMean(int64_t size, const Microkernels& kernels, Executor& executor);

  // Adds `count` adjacent rows, of one block at most.
  void add(const Rows& rows, int first, int count);
  // Adds the keys of a block that have a bit. No other is read.
  void add_keys(const Sequence& sequence, int block, uint64_t keys);
  // Writes the mean of at least one row, with its columns `stride` apart, and starts anew.
  void take(float* mean, int64_t stride);

 private:
  Arithmetic::Load load_;
  int64_t size_, count_ = 0;
  Tile rows_;
  float* sum_;
};

// The blocks that have a real key, and their means. Each sample numbers those by *places*, in
// order.
class KeyMeans {
 public:
  KeyMeans(const TopBlocks& top, const Microkernels& kernels, Executor& executor);

  // The most places of any sample, and then some, up to whole vectors.
  int64_t room() const { return panels_ * width_; }
  // The bin in each place.
  const int* bins(int64_t sample) const { return bins_ + sample * bin_count_; }
  int places_before(int64_t sample, int bin) const {
    return places_before_[sample * (bin_count_ + 1) + bin];
  }
  SegmentRange segments(int64_t sample, int place) const {
    return segments_ ? segments_[sample * bin_count_ + place] : SegmentRange{0, 0};
  }

  // The scores of `rows` query means, a multiple of 8, in the columns of those places and
  // maybe of others.
  void score(const Sequence& sequence, Tile queries, int rows, int first, int end,
             Tile scores) const;

 private:
  void list_blocks(int64_t sample);
  void average(int64_t sample, int place, RowMean& mean);
  float* at(const Sequence& sequence, int place) const;

  const TopBlocks& top_;
  const Attention& op_;
  const Microkernels& kernels_;
  int64_t bin_count_, width_, panels_;
  int *bins_, *places_before_;
  SegmentRange* segments_;  // null without segments
  float* values_;           // [batch, kv_heads, panels, d, width]
};

}  // namespace blocksparse::cpu
