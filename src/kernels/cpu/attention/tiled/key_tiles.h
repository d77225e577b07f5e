// One worker's operand tiles of the fused op's keys, or of its values.
#pragma once

#include "kernels/cpu/attention/tiled/row_walk.h"
#include "kernels/cpu/runtime/tile_cache.h"

namespace blocksparse::cpu {

// Row r of a tile is position r of its block. A key that is missing or hidden by key_mask is 0.
class KeyTiles {
 public:
  KeyTiles(const Attention& op, const Dense& source, Form form, const Arithmetic& arithmetic,
           int lanes, Executor& executor)
      : source_(source),
        size_(op.block_size()),
        layout_blocks_(op.keys.blocks),
        entries_({form, size_, source.size, arithmetic, lanes}, useful_blocks(op),
                 budget(op, source, executor.threads()), executor),
        are_far_(bytes() > TileCache::kManyTiles && capacity() > 1),
        announced_(entries_.count(), -1) {}

  int64_t columns() const { return source_.size; }
  int64_t stride() const { return entries_.shape().stride; }
  int64_t capacity() const { return entries_.count(); }

  // Whether the tiles outgrow the processor's caches.
  bool are_far() const { return are_far_; }

  // Of the run's block.
  const float* tile(const RowWalk& walk, const KeyRun& run) {
    const Sequence& sequence = walk.tile().sequence;
    const uint32_t block = walk.block_of(run);
    return entries_.tile(identity(sequence, block) + walk.is_cut(run), block, [&] {
      has_missed_ = true;
      return patch(sequence, block, walk.is_cut(run));
    });
  }

  // Where a block's tile is, or will be made.
  const float* place(uint32_t block) const { return entries_.place(block); }

  // Whether a tile had to be made since this was last asked.
  bool has_missed() { return std::exchange(has_missed_, false); }

  // Has the source and the place of a tile prefetched, once, if it is still to be made.
  void announce(const Sequence& sequence, uint32_t block, Lookahead& lookahead) {
    const int64_t wanted = identity(sequence, block);
    if (entries_.holds(wanted, block) ||
        std::exchange(announced_[entries_.entry(block)], wanted) == wanted ||
        real_keys_in_block(sequence, block * size_) == 0) {
      return;
    }
    constexpr int kRun = 256, kCachedFloats = 128 << 10;  // fewer places stay in the L2 cache
    if (capacity() * entries_.shape().area > kCachedFloats) {
      expect(lookahead,
             {{entries_.place(block), DType::kFloat32}, kRun, entries_.shape().area / kRun, kRun});
    }
    if (sequence.op().is_reordered()) {
      const Slots slots = Slots::of_keys(sequence.op(), block * size_);
      expect(lookahead, sequence.key_rows(source_), slots.tokens, slots.filled);
    } else {
      expect(lookahead,
             adjacent_keys(sequence, source_, sequence.keys.within(block * size_, size_)));
    }
  }

  // Under a local pattern, a few places serve in turn, and stay in the processor's cache. Heads
  // that share their keys do better to keep them all.
  static int64_t useful_blocks(const Attention& op) {
    const int all = most_key_blocks(op), per_tile = kGroupPositions / op.block_size();
    return op.heads_per_key_head > 1 ? all : std::min(all, widest_row(op) + per_tile - 1);
  }

 private:
  // One block of queries uses a tile for the few heads that share it, and must not pay for more.
  // Chosen blocks may lie anywhere, and a tile is faster to fetch from memory than to make again.
  // So if they are used often, the workers together may take as much as the source in float32.
  static int64_t budget(const Attention& op, const Dense& source, int threads) {
    if (op.q.axis.length <= op.block_size()) return 256 << 10;
    constexpr int kManyUses = 8;
    const int64_t uses = op.selection.count * op.queries.blocks * op.heads_per_key_head;
    if (!op.selection.is_given || uses < int64_t{kManyUses} * op.keys.blocks)
      return TileCache::kManyTiles;
    const int64_t rows = op.batch * source.heads * most_key_blocks(op) * op.block_size();
    return std::max(TileCache::kManyTiles, 4 * rows * source.size / threads);
  }

  int64_t bytes() const { return 4 * capacity() * entries_.shape().area; }

  // Even, which leaves the next number for the same block without its late keys.
  int64_t identity(const Sequence& sequence, uint32_t block) const {
    return 2 * ((sequence.index * source_.heads + sequence.key_head) * layout_blocks_ + block);
  }

  Patch patch(const Sequence& sequence, uint32_t block, bool is_cut) const {
    const int start = block * size_;
    const uint64_t kept = first_bits(is_cut ? sequence.first_late_key() - start : size_);
    return key_patch(sequence, source_, start, real_keys_in_block(sequence, start) & kept);
  }

  const Dense& source_;
  int size_;
  bool has_missed_ = false;
  int64_t layout_blocks_;
  TileEntries entries_;
  bool are_far_;
  std::vector<int64_t> announced_;  // for each cache entry
};

// Announces the key blocks of a later tile, and leaves half the lookahead for more urgent ones.
inline void announce_later(const QueryTile& tile, KeyTiles& keys, KeyTiles& values,
                           Lookahead& lookahead) {
  for (uint32_t n = 0; n < tile.entries.count && lookahead.count < Lookahead::kCapacity / 2; ++n) {
    for (KeyTiles* tiles : {&keys, &values})
      tiles->announce(tile.sequence, tile.table.cross(tile.entries.offset + n), lookahead);
  }
}

// If a panel's keys were new, so may the next one's be.
inline void announce_next(const RowWalk& walk, KeyTiles& keys, KeyTiles& values,
                          Lookahead& lookahead) {
  if (!keys.has_missed()) return;
  walk.for_each_upcoming(kGroupPositions, [&](uint32_t block) {
    for (KeyTiles* tiles : {&values, &keys})
      tiles->announce(walk.tile().sequence, block, lookahead);
  });
}

}  // namespace blocksparse::cpu
