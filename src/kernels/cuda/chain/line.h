// The live blocks of one row or column of a layout, laid end to end.
#pragma once

#include "kernels/common/sparsity/layout.h"
#include "kernels/cuda/primitives/piece.h"
#include "kernels/cuda/primitives/pipeline.h"

namespace blocksparse::cuda {

// In Unit::flags: it lies in a packed block, though perhaps past the length.
constexpr uint32_t kIsPacked = 1 << 8;

class Line {
 public:
  Line() = default;
  // `block_size` is the layout's, for a kernel that has it as a constant.
  BS_DEVICE Line(const Layout& layout, int block_size, bool is_column, int64_t head, int index)
      : table_(is_column ? layout.columns(head) : layout.rows(head)),
        crossed_(is_column ? layout.queries : layout.keys),
        blocks_(layout.blocks),
        block_size_(block_size),
        shift_(count_bits(block_size - 1)),
        span_(table_.checked_span(index, is_column ? layout.keys.blocks : layout.queries.blocks,
                                  layout.blocks, crossed_.blocks)) {}

  BS_DEVICE int units() const { return (span_.count << shift_) / kUnitRows; }

  // Its `entry` is the id of its packed block.
  BS_DEVICE Unit unit(int n) const { return n < units() ? unit_within(n) : Unit{}; }

  // For an n below units().
  BS_DEVICE Unit unit_within(int n) const {
    const uint32_t along = n * kUnitRows;
    const LineTable::Entry entry = table_.entry(span_.offset + (along >> shift_));
    if (entry.id >= blocks_ || entry.cross >= static_cast<uint32_t>(crossed_.blocks)) return {};
    const int position = (entry.cross << shift_) + (along & (block_size_ - 1));
    return {position, first_rows(crossed_.length - position) | kIsPacked, position, entry.id};
  }

 private:
  LineTable table_;
  Axis crossed_;
  uint32_t blocks_;
  int block_size_, shift_;
  LineTable::Span span_;
};

// A packed tensor as one whose rows are those of its blocks, one block after the other.
inline Dense as_rows(const Layout& layout, Elements packed) {
  const int64_t row = layout.block_size * size_of(packed.dtype);
  const int64_t head = layout.blocks * layout.block_size * row;
  return {packed, {}, layout.heads, layout.block_size, layout.heads * head, row, head};
}

// Where the keys of a unit lie in a packed tensor, in the same row of their block as `first` is of
// the head's first block.
BS_DEVICE Elements packed_at(Elements first, int block_size, const Unit& keys) {
  const int bytes = size_of(first.dtype);
  const void* block = advance(first.data, keys.entry, block_size * block_size * bytes);
  return {advance(block, keys.position & (block_size - 1), bytes), first.dtype};
}

// Zeroes the spare blocks of a head, shared out over `parts` thread blocks.
template <int kThreads>
BS_DEVICE void clear_spare_blocks(const Layout& layout, const HeadTask& task, int parts,
                                  const Dense& packed) {
  const auto is_spare = [&](int64_t id) {
    return layout.coordinate(task.head, id).query_block == kSpare;
  };
  if (layout.blocks == 0 || !is_spare(layout.blocks - 1)) return;
  const LineTable::Span last = layout.rows(task.head).span(layout.queries.blocks - 1);
  const int64_t live = int64_t{last.offset} + last.count - layout.queries.blocks;
  const int64_t area = layout.block_area();
  const Elements first = packed.rows(task.sample, task.head).first;
  BS_NO_UNROLL
  for (int64_t at = (live < 0 ? 0 : live) * area + 8 * (task.part * kThreads + thread_index());
       at < layout.blocks * area; at += int64_t{8} * parts * kThreads) {
    // A bad last span must not wipe what other thread blocks write.
    if (is_spare(at >> count_bits(area - 1))) store({first + at, 8}, {});
  }
}

}  // namespace blocksparse::cuda
