// Which tiles of queries a call of the fused op has, sequence by sequence.
#pragma once

#include <vector>

#include "kernels/common/attention/attention.h"
#include "kernels/cpu/masks/block_range.h"
#include "kernels/cpu/masks/segments.h"

namespace blocksparse::cpu {

// A tile has a sequence's queries from one row of the layout, or from a group of rows. All heads
// have the same tiles.
class TilePlan {
 public:
  struct Source {
    uint32_t record;  // of the table `row_groups`, or else of `rows`
    bool is_group;
  };

  // For an op that has passed check_sequences. Checks the groups that it takes.
  explicit TilePlan(const Attention& op);

  // Of one head of all sequences.
  int64_t rows() const { return rows_; }
  int64_t tiles() const { return sources_.size(); }

  int64_t tiles(int64_t sequence) const { return starts_[sequence + 1] - starts_[sequence]; }
  // A sequence's tiles ascend by their first query.
  Source source(int64_t sequence, int64_t tile) const { return sources_[starts_[sequence] + tile]; }

  const Segments& segments() const { return segments_; }

 private:
  Segments segments_;
  int64_t rows_ = 0;
  std::vector<int64_t> starts_;  // [sequences + 1], in `sources_`
  std::vector<Source> sources_;
};

// The most blocks in which one sequence has keys.
int most_key_blocks(const Attention& op);
// The most blocks from the first key of a row in use to its last. For an op that has been checked.
int widest_row(const Attention& op);

}  // namespace blocksparse::cpu
