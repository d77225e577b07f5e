// One worker's operand tiles of the fused op's keys, or of its values.
#pragma once

#include "kernels/cpu/attention/tiled/row_walk.h"
#include "kernels/cpu/runtime/tile_cache.h"

namespace blocksparse::cpu {

// Row r of a tile is position r of its block. A key that is missing or hidden by key_mask is 0,
// except that the units past a sequence's end, which no run has, hold anything.
class KeyTiles {
 public:
  KeyTiles(const Attention& op, const Dense& source, Form form, const Arithmetic& arithmetic,
           int lanes, Executor& executor)
      : source_(source),
        size_(op.block_size()),
        layout_blocks_(op.keys.blocks),
        entries_({form, size_, source.size, arithmetic, lanes}, useful_blocks(op),
                 budget(op, source, executor.threads()), executor),
        are_far_(bytes() > kTileCacheBytes && capacity() > 1),
        unit_floats_(entries_.shape().area * kUnit / size_),
        announced_(entries_.count(), -1) {}

  int64_t columns() const { return source_.size; }
  int64_t stride() const { return entries_.shape().stride; }
  int64_t capacity() const { return entries_.count(); }

  // Whether the tiles outgrow the processor's caches.
  bool are_far() const { return are_far_; }

  // A run's rows of its block's tile, and the same rows of the tile a panel later, if it is there.
  using RunRows = NarrowDots::Keys;

  // For each run of the walk's panel. It makes the tiles that are missing.
  void find(const RowWalk& walk, RunRows* found) {
    const Sequence& sequence = walk.tile().sequence;
    const int64_t first = identity(sequence, 0);
    for (const KeyRun& run : walk) {
      const uint32_t block = walk.block_of(run);
      const bool is_cut = walk.is_cut(run);
      if (entries_.claim(first + 2 * block + is_cut, block)) copy(sequence, block, is_cut);
      const int64_t offset = uint32_t(walk.row_in_block(run)) / kUnit * unit_floats_;
      *found++ = {entries_.place(block) + offset, entries_.place(walk.block_after(run)) + offset};
    }
  }

  using Tensors = std::initializer_list<const Dense*>;

  // For each block that a later tile will have to copy, asks once for its rows in `tensors` to be
  // prefetched, until the lookahead is half full.
  void announce(const QueryTile& tile, Tensors tensors, Lookahead& lookahead) {
    const int64_t first = identity(tile.sequence, 0);
    for (uint32_t n = 0; n < tile.entries.count && lookahead.count < Lookahead::kCapacity / 2;
         ++n) {
      const uint32_t block = tile.table.cross(tile.entries.offset + n);
      const int64_t wanted = first + 2 * block;
      if (entries_.holds(wanted, block) ||
          std::exchange(announced_[entries_.entry(block)], wanted) == wanted ||
          real_keys_in_block(tile.sequence, block * size_) == 0) {
        continue;
      }
      for (const Dense* source : tensors)
        expect_keys(lookahead, tile.sequence, *source, block * size_);
    }
  }

  // How many blocks are worth keeping. A local pattern reuses a few entries in turn, which then
  // stay in the processor's cache. If several heads share the keys, it is faster to keep all
  // blocks.
  static int64_t useful_blocks(const Attention& op) {
    const int all = most_key_blocks(op), per_tile = kGroupPositions / op.block_size();
    return op.heads_per_key_head > 1 ? all : std::min(all, widest_row(op) + per_tile - 1);
  }

 private:
  // In bytes. If a selection keeps all its blocks, the workers together take as much as the source
  // would in float32.
  static int64_t budget(const Attention& op, const Dense& source, int threads) {
    if (op.q.axis.length <= op.block_size()) return kSmallTileCacheBytes;
    const int64_t uses = op.selection.count * op.queries.blocks * op.heads_per_key_head;
    if (!op.selection.is_given || uses < kUsesToKeepAllTiles * op.keys.blocks)
      return kTileCacheBytes;
    const int64_t rows = op.batch * source.heads * most_key_blocks(op) * op.block_size();
    return std::max(kTileCacheBytes, 4 * rows * source.size / threads);
  }

  int64_t bytes() const { return 4 * capacity() * entries_.shape().area; }

  // Always even. The odd number after it stands for the same block with its late keys set to 0.
  int64_t identity(const Sequence& sequence, uint32_t block) const {
    return 2 * ((sequence.index * source_.heads + sequence.key_head) * layout_blocks_ + block);
  }

  __attribute__((noinline)) void copy(const Sequence& sequence, uint32_t block, bool is_cut) const {
    const int start = block * size_;
    const uint64_t kept = first_bits(is_cut ? sequence.first_late_key() - start : size_);
    const Patch rows =
        key_patch(sequence, source_, start, real_keys_in_block(sequence, start) & kept);
    entries_.shape().fill(rows, entries_.place(block), round_up(rows.rows, kUnit));
  }

  const Dense& source_;
  int size_;
  int64_t layout_blocks_;
  TileEntries entries_;
  bool are_far_;
  int64_t unit_floats_;
  std::vector<int64_t> announced_;  // for each cache entry
};

}  // namespace blocksparse::cpu
