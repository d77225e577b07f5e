// Where the documents of `segment_ids` lie, so that a tile need not look at the keys of others.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/common/sparsity/document.h"

namespace blocksparse::cpu {

// What some queries can see, going by their segment ids. The default is nothing.
struct SegmentReach {
  SegmentRange ids;
  int first_block = kMaxLength, end_block = 0;  // no other key block has one of the ids

  void add(const SegmentReach& other) {
    ids = {std::min(ids.least, other.ids.least), std::max(ids.most, other.ids.most)};
    first_block = std::min(first_block, other.first_block);
    end_block = std::max(end_block, other.end_block);
  }

  // Of a block whose real keys have these ids. kPart leaves it to each query and key.
  Share share(SegmentRange keys) const {
    if (keys.most < ids.least || ids.most < keys.least) return Share::kNone;
    return ids.least == ids.most && keys.least == keys.most ? Share::kAll : Share::kPart;
  }
};

// A summary of each block of queries and of keys. The ids may come in any order, and may recur.
class Segments {
 public:
  explicit Segments(const Attention& op);

  // Not without segments, nor in a reordered layout, whose blocks mix distant tokens.
  bool are_known() const { return !starts_.empty(); }

  // For blocks in which the sequence has queries, and keys.
  const SegmentReach& of_row(int64_t sequence, int row) const {
    return rows_[starts_[sequence].row + row];
  }
  SegmentRange of_keys(int64_t sequence, int block) const {
    return key_blocks_[starts_[sequence].key_block + block];
  }

 private:
  // Where the layout's first blocks would lie, for one sequence.
  struct Start {
    int64_t row, key_block;
  };

  std::vector<Start> starts_;
  std::vector<SegmentReach> rows_;
  std::vector<SegmentRange> key_blocks_;
};

}  // namespace blocksparse::cpu
