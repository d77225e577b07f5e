// Lists the keys that a few queries see, in all the heads that share those keys.
#pragma once

#include <vector>

#include "kernels/common/attention/sequence.h"
#include "kernels/cpu/attention/decode/microkernels.h"
#include "kernels/cpu/masks/block_masks.h"
#include "kernels/cpu/selection/table_sharing.h"

namespace blocksparse::cpu {

// A viewer is a query under one head of the layout. They are numbered by head, then query.
inline int64_t viewing_heads(const Attention& op) {
  return heads_per_table(op) > 1 ? 1 : op.heads_per_key_head;
}

// Keys that some viewer sees, in order. No other key is ever read, so its data cannot leak.
struct KeySpan {
  int count = 0;
  // After a part: the count is 0, and the rows are where the next part may start.
  bool is_guess = false;
  // From `count` on, these repeat the last key.
  const char *keys[kSpanKeys], *values[kSpanKeys];
  int32_t positions[kSpanKeys] = {};  // that the user knows
  std::vector<uint64_t> visible;      // for each viewer, a bit for each key
};

class KeyWalk {
 public:
  // Takes all the memory that sequences of up to `most_queries` need.
  KeyWalk(const Attention& op, int most_queries);

  // For the head of `sequence`, which must outlast the walk, and the next ones that share its keys:
  // `sharers` in all.
  void start(const Sequence& sequence, int64_t sharers);
  // The live blocks of the longest row of the layout that the queries lie in.
  int64_t length() const { return longest().left(); }
  // How many keys are left, at most.
  int64_t most_keys() const;
  // Keeps only one of `parts` stretches of about the same length. At most length() parts.
  void narrow(int part, int parts);

  // Goes to the end, and counts the blocks on the way, once for each viewer.
  struct Blocks {
    int64_t live, walked;  // in the viewer's own row, and in any
  };
  Blocks count_blocks();

  // Moves on by a span, whose count is 0 at the end.
  void fill(KeySpan& span);
  // Turns the empty span that comes after `last` into a guess, for prefetching.
  void guess(const KeySpan& last, KeySpan& span) const;

 private:
  // What is left of one row of the layout.
  struct Line {
    GroupTable table;
    uint32_t next, end;
    Extent queries;
    int first_viewer;

    uint32_t left() const { return end - next; }
    bool is_at(uint32_t block) const { return left() > 0 && table.cross(next) == block; }
    void keep(uint32_t first_block, uint32_t end_block);
  };

  const Line& longest() const;
  uint32_t next_block() const;  // or kSpare
  bool enter_next_block();
  void see_block(uint32_t block);
  uint64_t keys_in_segment(int64_t segment) const;

  const Attention& op_;
  const Sequence* sequence_;
  std::vector<Line> lines_;
  int viewers_;

  // The current block: its first position, and a bit for each of its keys.
  int block_start_;
  uint64_t unlisted_;
  std::vector<uint64_t> seen_;  // by each viewer
};

}  // namespace blocksparse::cpu
