// Where the fused op's sequences lie. A position counts along the layout, and a row along a tensor.
#pragma once

#include "kernels/common/sparsity/layout.h"

namespace blocksparse {

// The positions that a sequence has queries for, or keys.
struct Extent {
  int first, count;
  int origin;  // the position that the tensor's row 0 would have

  BS_INLINE int end() const { return first + count; }
  BS_INLINE int row_of(int position) const { return position - origin; }
  BS_INLINE bool contains(int position) const { return first <= position && position < end(); }
  BS_INLINE bool covers(int start, int width) const {
    return first <= start && start + width <= end();
  }
  BS_INLINE bool overlaps(int start, int width) const {
    return count > 0 && start < end() && first < start + width;
  }

  // Its part of `width` positions from `start` on, which may be empty.
  BS_INLINE Extent within(int start, int width) const {
    const int from = clamp(first, start, start + width);
    return {from, clamp(end(), start, start + width) - from, origin};
  }
};

// An input with a number for each sequence, or one for all. An absent one is 0.
struct PerSequence {
  const int64_t* values;
  int64_t constant;  // counts if there are no values
  bool is_given, varies;

  BS_INLINE int64_t of(int64_t sequence) const {
    return values ? values[varies ? sequence : 0] : constant;
  }
};

// What places the rows of the queries' tensors, or of the keys', in the layout.
struct Side {
  int rows;   // of a sample
  int limit;  // positions that a sequence may have
  PerSequence offsets;
  const int64_t* bounds;   // [sequences + 1], if they are packed into one sample
  const int64_t* lengths;  // [sequences], if they are not those of the rows, as in pages

  // The rows of one sequence, and the position of the first. Nothing here has been checked.
  struct Claim {
    int64_t begin, end, offset;
  };

  BS_INLINE Claim claim(int64_t sequence) const {
    if (bounds) return {bounds[sequence], bounds[sequence + 1], offsets.of(sequence)};
    return {0, lengths ? lengths[sequence] : rows, offsets.of(sequence)};
  }

  BS_INLINE bool has_rows(const Claim& claim, int64_t sequence) const {
    return 0 <= claim.begin && (claim.begin == 0 || sequence > 0) && claim.begin <= claim.end &&
           claim.end <= (lengths ? limit : rows);
  }
  // For a claim that has its rows.
  BS_INLINE bool has_positions(const Claim& claim, bool may_be_negative) const {
    return (may_be_negative || claim.offset >= 0) &&
           claim.offset <= limit - (claim.end - claim.begin);
  }

  // For a claim that has both. Rows at negative positions are left out.
  static BS_INLINE Extent extent(const Claim& claim) {
    const int length = claim.end - claim.begin;
    const int offset = claim.offset < -length ? -length : claim.offset;
    const int first = offset < 0 ? 0 : offset;
    return {first, offset + length - first, offset - static_cast<int>(claim.begin)};
  }

  // The rows of a sample that belong to no sequence, if its sequences fit. They follow packed
  // sequences, and come before any other.
  struct Padding {
    int begin, end;
  };
  BS_INLINE Padding padding(int64_t sample, int64_t sequences) const {
    if (bounds) return {static_cast<int>(bounds[sequences]), rows};
    return {0, rows - extent(claim(sample)).count};
  }
};

// Keys and values in pools [pages, page_size, heads, size].
struct Pages {
  const int64_t* page_table;  // [batch, per_sample]; negative for a page that is not there
  int64_t per_sample, count;
  int size;  // 0 if there are no pools

  BS_INLINE int64_t holding(int64_t sample, int position) const {
    return page_table[sample * per_sample + position / size];
  }
};

struct Placement {
  Extent queries, keys;
  bool fits;  // if not, the extents are some that lie inside both the tensors and the layout
  // Add these to a position to get the caller's. They are 0 except under a Selection.
  int q_shift = 0, k_shift = 0;

  // As a Selection needs it: a query's position is its row, and the first key's is below 64.
  BS_INLINE Placement shifted() const {
    const int dropped = keys.first / kMostBlockSize * kMostBlockSize;
    return {{queries.row_of(queries.first), queries.count, 0},
            {keys.first - dropped, keys.count, keys.origin - dropped},
            fits,
            queries.origin,
            dropped};
  }
};

}  // namespace blocksparse
