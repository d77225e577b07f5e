// The means that top_blocks compares: of the keys of each block, and of the queries of each row.
#pragma once

#include "kernels/common/top_blocks.h"
#include "kernels/cpu/executor.h"
#include "kernels/cpu/microkernels.h"

namespace blocksparse::cpu {

// One worker's mean of rows of q or k, summed in their order.
class RowMean {
 public:
  RowMean(int64_t size, const Microkernels& kernels, Executor& executor);

  // Adds `count` adjacent rows, of one block at most.
  void add(const Rows& rows, int first, int count);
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
  // The shifted block in each place.
  const int* blocks(int64_t sample) const { return blocks_ + sample * key_blocks_; }
  int places_before(int64_t sample, int block) const {
    return places_before_[sample * (key_blocks_ + 1) + block];
  }

  // The scores of `rows` query means, a multiple of 8, for the first `places` and maybe more.
  void score(const Sequence& sequence, Tile queries, int rows, int places, Tile scores) const;

 private:
  void list_blocks(const Sequence& sequence);
  void average(const Sequence& sequence, int place, RowMean& mean);
  float* at(const Sequence& sequence, int place) const;

  const Attention& op_;
  const Microkernels& kernels_;
  int64_t key_blocks_, width_, panels_;
  int *blocks_, *places_before_;
  float* values_;  // [batch, kv_heads, panels, d, width]
};

}  // namespace blocksparse::cpu
