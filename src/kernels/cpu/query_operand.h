// One operand tile for queries or their output gradients, or float32 sums of that shape.
#pragma once

#include "kernels/cpu/query_tile.h"
#include "kernels/cpu/tile_cache.h"

namespace blocksparse::cpu {

// The most slots that a tile of the call has.
inline int most_slots(const Attention& op) {
  const int blocks = op.is_reordered() ? op.queries.blocks : op.query_blocks();
  return std::min(kGroupPositions, std::max(1, blocks) * op.block_size());
}

// Has a tile's rows of a tensor prefetched.
inline void expect(Lookahead& lookahead, const QueryTile& tile, const Dense& dense) {
  if (!tile.sequence.op().is_reordered())
    return tile.for_each_run(
        [&](int, const Extent& run) { expect(lookahead, tile.patch(dense, run)); });
  for (const QueryTile::Member& member : tile)
    expect(lookahead, tile.sequence.query_rows(dense), tile.tokens_of(member),
           tile.filled_of(member));
}

// As Microkernels::store, with a row and a factor for each slot.
inline void store_slots(const Microkernels& kernels, Tile from, const QueryTile& tile,
                        const Dense& to, const float* factors) {
  tile.for_each_run([&](int slot, const Extent& queries) {
    kernels.store({from.data + slot * from.stride, from.stride}, tile.patch(to, queries),
                  factors + slot);
  });
}

class QueryOperand {
 public:
  QueryOperand(const Attention& op, const Dense& source, Form form, const Arithmetic& arithmetic,
               int lanes, Executor& executor)
      : source_(source),
        form_(form),
        arithmetic_(arithmetic),
        lanes_(lanes),
        data_(executor.scratch<float>(shape(most_slots(op)).area)),
        gathered_(executor.scratch<char>(most_slots(op) * row_bytes())) {}

  // Slots that have no query are 0.
  void load(const QueryTile& tile) {
    make_room(tile);
    shape(tile).fill(tile.is_contiguous ? tile.patch(source_, tile.all()) : gather(tile), data_);
  }
  // It then holds anything.
  void make_room(const QueryTile& tile) { stride_ = shape(tile).stride; }

  Tile tile() const { return {data_, stride_}; }

 private:
  TileShape shape(int slots) const { return {form_, slots, source_.size, arithmetic_, lanes_}; }
  TileShape shape(const QueryTile& tile) const { return shape(round_up(tile.slots, kUnit)); }
  int64_t row_bytes() const { return source_.size * size_of(source_.elements.dtype); }

  Patch gather(const QueryTile& tile) const {
    for_each_bit(first_bits(tile.slots) & ~tile.filled,
                 [&](int slot) { std::memset(gathered_ + slot * row_bytes(), 0, row_bytes()); });
    tile.for_each_run([&](int slot, const Extent& queries) {
      const Patch from = tile.patch(source_, queries);
      for (int r = 0; r < from.rows; ++r) {
        std::memcpy(gathered_ + (slot + r) * row_bytes(), (from.elements + r * from.stride).data,
                    row_bytes());
      }
    });
    return {{gathered_, source_.elements.dtype}, source_.size, tile.slots, source_.size};
  }

  const Dense& source_;
  Form form_;
  const Arithmetic& arithmetic_;
  int lanes_;
  float* data_;
  char* gathered_;
  int64_t stride_ = 0;
};

}  // namespace blocksparse::cpu
