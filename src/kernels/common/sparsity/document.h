// What a query of `top_blocks` may see of each block: the real keys of its own segment, and under a
// causal rule only those up to itself.
#pragma once

#include "kernels/common/attention/sequence.h"

namespace blocksparse {

// The least and the greatest segment id of a block's real keys. Most blocks are judged by it alone.
struct alignas(16) SegmentRange {
  int64_t least = INT64_MAX, most = INT64_MIN;

  static BS_INLINE SegmentRange of(const Sequence& sequence, int block) {
    const int size = sequence.op().block_size();
    const uint64_t real = sequence.real_keys(block * size, size);
    SegmentRange range;
    for (int n = 0; n < size; ++n) {
      if (!(real >> n & 1)) continue;
      const int64_t id = sequence.key_segment(sequence.keys.row_of(block * size + n));
      range = {id < range.least ? id : range.least, id > range.most ? id : range.most};
    }
    return range;
  }
};

enum class Share { kNone, kPart, kAll };

class Document {
 public:
  // For a row of q that has a query.
  BS_INLINE Document(const Sequence& sequence, int row)
      : sequence_(sequence),
        size_(sequence.op().block_size()),
        end_(row + sequence.causal_lead()),
        segment_(sequence.has_segments() ? sequence.query_segment(row) : 0) {}

  // Of the real keys of a block that has some. Without segments, the range is {0, 0}.
  BS_INLINE Share share(int block, SegmentRange range) const {
    if (segment_ < range.least || segment_ > range.most) return Share::kNone;
    if (range.least == range.most && (block + 1) * size_ <= end_) return Share::kAll;
    return keys(block) == 0 ? Share::kNone : Share::kPart;
  }

  // A bit for each key of the block.
  BS_INLINE uint64_t keys(int block) const {
    const int start = block * size_;
    uint64_t bits = sequence_.real_keys(start, size_) & first_bits(end_ - start);
    for (int n = 0; sequence_.has_segments() && n < size_; ++n) {
      if (bits >> n & 1 && sequence_.key_segment(sequence_.keys.row_of(start + n)) != segment_)
        bits ^= uint64_t{1} << n;
    }
    return bits;
  }

 private:
  const Sequence& sequence_;
  int size_, end_;  // it sees no key from that position on
  int64_t segment_;
};

}  // namespace blocksparse
