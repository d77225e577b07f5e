// The live blocks of one row or column of a layout, laid end to end.
#pragma once

#include "kernels/common/layout.h"
#include "kernels/cuda/piece.h"

namespace blocksparse::cuda {

// One position along a line.
struct Spot {
  int64_t id;    // its packed block
  int within;    // its index in that block
  int position;  // the key that it is in a row, or the query in a column
  int existing;  // how many positions exist from it to the block's end; 0 past the line's end
  bool is_live;  // false past the line's end, and for a bad entry
};

class Line {
 public:
  BS_DEVICE Line(const Layout& layout, bool is_column, int64_t head, int64_t index)
      : table_(is_column ? layout.columns(head) : layout.rows(head)),
        crossed_(is_column ? layout.queries : layout.keys),
        blocks_(layout.blocks),
        shift_(count_bits(layout.block_size - 1)),
        span_(table_.checked_span(index, is_column ? layout.keys.blocks : layout.queries.blocks,
                                  layout.blocks, crossed_.blocks)) {}

  BS_DEVICE int length() const { return span_.count << shift_; }

  BS_DEVICE Spot at(int along) const {
    if (along >= length()) return {};
    const LineTable::Entry entry = table_.entry(span_.offset + (along >> shift_));
    if (entry.id >= blocks_ || entry.cross >= static_cast<uint32_t>(crossed_.blocks)) return {};
    const int within = along & (crossed_.block_size - 1), first = entry.cross << shift_;
    return {entry.id, within, first + within,
            clamp(crossed_.length - first, 0, crossed_.block_size) - within, true};
  }

 private:
  LineTable table_;
  Axis crossed_;
  uint32_t blocks_;
  int shift_;
  LineTable::Span span_;
};

// Zeroes the spare slots of a head, shared out over `parts` thread blocks.
template <int kThreads>
BS_DEVICE void clear_spare_slots(const Layout& layout, const HeadTask& task, int64_t parts,
                                 Elements packed) {
  const int lines = layout.queries.blocks;
  const LineTable::Span last = layout.rows(task.head).span(lines - 1);
  const int64_t live = clamp(int64_t{last.offset} + last.count - lines, 0, layout.blocks);
  const int64_t start = layout.packed_offset(task.sample, task.head, 0), area = layout.block_area();
  for (int64_t at = live * area + 8 * (task.part * kThreads + thread_index());
       at < layout.blocks * area; at += 8 * parts * kThreads) {
    // A bad last span must not wipe what other thread blocks write.
    if (layout.coordinate(task.head, at / area).query_block == kSpare)
      store({packed + start + at, 8}, {});
  }
}

}  // namespace blocksparse::cuda
