// A layout as the kernels see it: its geometry and its lookup tables.
#pragma once

#include "kernels/common/core/types.h"

namespace blocksparse {

constexpr int64_t kMaxLength = int64_t{1} << 24;
constexpr int kMostBlockSize = 64;
constexpr int64_t kMaxBlocks = int64_t{1} << 24;

// Tables are uint32 because TensorFlow keeps int32 tensors in host memory. Python's -1 is kSpare.
constexpr uint32_t kSpare = 0xffffffff;

struct Coordinate {
  uint32_t query_block, key_block;
};

// One head of `nn_lut`, whose lines are the layout's rows, or of `tn_lut`, whose lines are its
// columns: a Span for each line, and then the Entries to which the spans point.
struct LineTable {
  struct Span {
    uint32_t offset, count;
  };
  struct Entry {
    uint32_t id;  // which packed block
    uint32_t
        cross;  // where it lies along the line: a key block in a row, a query block in a column
  };

  const uint32_t* words;

  BS_INLINE Span span(int64_t line) const { return {words[2 * line], words[2 * line + 1]}; }
  // For a table that nobody has checked, of `lines` spans and `entries` entries: empty if the span
  // leaves the table or is longer than `longest`.
  BS_INLINE Span checked_span(int64_t line, int64_t lines, int64_t entries, int64_t longest) const {
    const Span found = span(line);
    const bool sound =
        found.count <= longest && int64_t{found.offset} + found.count <= lines + entries;
    return sound ? found : Span{};
  }
  BS_INLINE Entry entry(uint32_t at) const {
    const uint32_t* pair = words + 2 * uint64_t{at};
    return {pair[0], pair[1]};
  }
};

// The query positions or the key positions. The last block may be cut short by the length.
struct Axis {
  int length, block_size, blocks;

  BS_INLINE int extent(int64_t block) const {
    return static_cast<int>(clamp(length - block * block_size, 0, block_size));
  }
};

struct Layout {
  int block_size;
  int64_t heads;
  int64_t lut_heads;  // 1 when all heads share the tables
  int64_t blocks;     // packed blocks in each head; a head's spare ones come last
  Axis queries, keys;
  const uint32_t* nt_lut;  // [lut_heads, blocks, 2]
  const uint32_t* nn_lut;  // [lut_heads, queries.blocks + blocks, 2]
  const uint32_t* tn_lut;  // [lut_heads, keys.blocks + blocks, 2]

  BS_INLINE int block_area() const { return block_size * block_size; }
  BS_INLINE int64_t lut_head(int64_t head) const { return lut_heads == 1 ? 0 : head; }

  // How many a packed tensor holds.
  BS_INLINE double scores(int64_t batch) const {
    return 1.0 * batch * heads * blocks * block_area();
  }

  BS_INLINE bool contains(Coordinate at) const {
    return int64_t{at.query_block} < queries.blocks && int64_t{at.key_block} < keys.blocks;
  }
  BS_INLINE Coordinate coordinate(int64_t head, int64_t id) const {
    const uint32_t* pair = nt_lut + 2 * (lut_head(head) * blocks + id);
    return {pair[0], pair[1]};
  }
  BS_INLINE LineTable rows(int64_t head) const {
    return {nn_lut + 2 * lut_head(head) * (queries.blocks + blocks)};
  }
  BS_INLINE LineTable columns(int64_t head) const {
    return {tn_lut + 2 * lut_head(head) * (keys.blocks + blocks)};
  }

  // Where a block starts in a packed tensor [batch, heads, blocks, block_size, block_size].
  BS_INLINE int64_t packed_offset(int64_t sample, int64_t head, int64_t id) const {
    return ((sample * heads + head) * blocks + id) * block_area();
  }
};

// Tasks are numbered by sample, then head, then a part of the head.
struct HeadTask {
  int64_t sample, head, part;

  static BS_INLINE HeadTask numbered(int64_t task, int64_t heads, int64_t parts) {
    return {task / parts / heads, task / parts % heads, task % parts};
  }
};

}  // namespace blocksparse
