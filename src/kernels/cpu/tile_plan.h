// Which tiles of queries a call of the fused op has, sequence by sequence.
#pragma once

#include <vector>

#include "kernels/common/attention.h"

namespace blocksparse::cpu {

// A tile is a group of `table()` that has some of a sequence's queries. All heads have the same.
class TilePlan {
 public:
  // For an op that has passed check_sequences.
  explicit TilePlan(const Attention& op);

  const GroupTable& table() const { return table_; }
  int64_t tiles(int64_t sequence) const { return starts_[sequence + 1] - starts_[sequence]; }
  // A sequence's tiles ascend by their first query.
  uint32_t group(int64_t sequence, int64_t tile) const { return groups_[starts_[sequence] + tile]; }

  // The tiles of all heads are numbered by sequence, then head. The task's `sample` is its
  // sequence.
  int64_t tasks() const { return starts_.back() * heads_; }
  HeadTask task(int64_t number) const;

 private:
  GroupTable table_;
  int64_t heads_;
  std::vector<int64_t> starts_;  // [sequences + 1], in `groups_`
  std::vector<uint32_t> groups_;
};

// The blocks of the layout in which an extent has positions.
struct BlockRange {
  int first, end;

  BlockRange(const Extent& extent, int block_size)
      : first(extent.first / block_size),
        end(extent.count == 0 ? first : ceil_div(extent.end(), block_size)) {}
  int count() const { return end - first; }
};

// The most blocks in which one sequence has keys.
int most_key_blocks(const Attention& op);

}  // namespace blocksparse::cpu
