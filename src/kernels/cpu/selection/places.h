// The key blocks that top_blocks may choose. Each sample numbers them by *places*, in order.
#pragma once

#include "kernels/common/sparsity/document.h"
#include "kernels/common/sparsity/top_blocks.h"
#include "kernels/cpu/runtime/executor.h"

namespace blocksparse::cpu {

struct PlaceRange {
  int first, end;

  int count() const { return end - first; }
};

// A block has a place if it has a real key, and is a candidate of some query.
class KeyPlaces {
 public:
  // A bit for each real key of a block, and the row of k that goes with bit 0.
  struct Keys {
    uint64_t bits;
    int row;
  };

  KeyPlaces(const TopBlocks& top, Executor& executor);

  int count(int64_t sample) const { return before(sample, bin_count_); }
  int most() const { return most_; }  // of any sample
  // The most that one row of ids chooses from.
  int most_candidates() const { return most_candidates_; }
  int before(int64_t sample, int bin) const { return before_[sample * (bin_count_ + 1) + bin]; }

  // The bin in each place.
  const int* bins(int64_t sample) const { return bins_ + sample * bin_count_; }
  const Keys* keys(int64_t sample) const { return keys_ + sample * bin_count_; }
  SegmentRange segments(int64_t sample, int place) const {
    return segments_ ? segments_[sample * bin_count_ + place] : SegmentRange{0, 0};
  }

 private:
  void list_blocks(const TopBlocks& top, int64_t sample);
  void find_segments(const TopBlocks& top, Executor& executor);

  int bin_count_, most_ = 0, most_candidates_ = 0;
  int *bins_, *before_;
  Keys* keys_;
  SegmentRange* segments_ = nullptr;
};

}  // namespace blocksparse::cpu
