// Operand tiles: copies of blocks of a dense tensor, in the form that a product takes.
//
// The rows of a head lie heads * size apart, often a power of two, and so compete for a few cache
// sets when they are read in place. A copy is contiguous, converted, and transposed if need be.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "kernels/common/core/dense.h"
#include "kernels/cpu/micro/microkernels.h"
#include "kernels/cpu/runtime/executor.h"
#include "kernels/cpu/runtime/huge_pages.h"

namespace blocksparse::cpu {

// The stride of a tile. Long rows get one more cache line, which spreads a column over the sets.
inline int64_t tile_stride(int64_t columns, int lanes) {
  const int64_t whole = round_up(columns, lanes);
  return whole % 128 == 0 ? whole + 16 : whole;
}

inline Patch block_patch(const Dense& dense, int64_t sample, int64_t head, int64_t block) {
  const Rows rows = dense.rows(sample, head);
  return {rows.at(block * dense.axis.block_size), rows.stride(), dense.axis.extent(block),
          rows.size};
}

// Asks for the patch to be prefetched, unless the lookahead is full.
inline void expect(Lookahead& lookahead, const Patch& patch) {
  if (patch.rows == 0 || lookahead.count == Lookahead::kCapacity) return;
  const int size = size_of(patch.elements.dtype);
  lookahead.pending[lookahead.count++] = {patch.elements.data, patch.stride * size,
                                          patch.columns * size, patch.rows, 0};
}

// The same for the rows of `tokens`, up to the last slot that is `filled`.
inline void expect(Lookahead& lookahead, const Rows& rows, const uint32_t* tokens,
                   uint64_t filled) {
  if (filled == 0 || lookahead.count == Lookahead::kCapacity) return;
  const int first = __builtin_ctzll(filled), end = 64 - __builtin_clzll(filled);
  lookahead.pending[lookahead.count++] = {
      rows.first.data, rows.stride_bytes, rows.size * size_of(rows.first.dtype), end, first,
      tokens};
}

// Spreads the pending rows over as many register tiles as came by since the last call. A tile of
// queries with few keys has too few for one row each.
inline void set_pace(Lookahead& lookahead) {
  int64_t rows = 0;
  for (int n = 0; n < lookahead.count; ++n)
    rows += lookahead.pending[n].count - lookahead.pending[n].done;
  const int64_t tiles = std::exchange(lookahead.tiles, 0);
  lookahead.pace = tiles == 0 ? 1 : clamp(ceil_div(5 * rows, 4 * tiles), 1, kMostPrefetchedRows);
}

// Where a product's depth runs in the source, as in Arithmetic.
enum class Form { kAlong, kAcross, kTransposed };

struct TileShape {
  Arithmetic::Load load;
  Form form;
  int rows, packing;
  int64_t stride, area;

  TileShape(Form form, int rows, int64_t columns, const Arithmetic& arithmetic, int lanes)
      : form(form), rows(rows), packing(arithmetic.packing) {
    const int64_t words = arithmetic.words(columns);
    const auto set = [&](Arithmetic::Load loader, int64_t height, int64_t width) {
      load = loader;
      stride = tile_stride(width, lanes);
      area = height * stride;
    };
    form == Form::kAlong    ? set(arithmetic.load_along, rows, words)
    : form == Form::kAcross ? set(arithmetic.load_across, arithmetic.words(rows), columns)
                            : set(arithmetic.load_transposed, words, rows);
  }

  // Rows that `from` lacks are 0, or at least those below `end`.
  void fill(const Patch& from, float* tile) const { fill(from, tile, rows); }
  void fill(const Patch& from, float* tile, int64_t end) const {
    if (from.rows < end) {
      const auto start_of = [&](int64_t row) {
        return tile + (form == Form::kAcross ? row / packing : row) * stride;
      };
      form == Form::kTransposed ? std::fill(tile, tile + area, 0.f)
                                : std::fill(start_of(from.rows), start_of(end), 0.f);
    }
    load(from, {tile, stride});
  }
};

// A panel of scores as an operand. Pairs of bfloat16 are made by `load`, in `room`.
inline Tile panel_operand(const Arithmetic& arithmetic, Arithmetic::Load load,
                          const ScorePanel& panel, float* scores, Tile room) {
  if (arithmetic.packing == 1) return {scores, panel.width};
  load({{scores, DType::kFloat32}, panel.width, panel.keys, panel.width}, room);
  return room;
}

// Room for one worker's tiles of `blocks` adjacent blocks, or for fewer within a budget of bytes.
class TileEntries {
 public:
  TileEntries(TileShape shape, int64_t blocks, int64_t budget, Executor& executor)
      : shape_(shape),
        held_(entries_within(blocks, budget), -1),
        last_entry_(held_.size() - 1),
        tiles_(paged_scratch(executor, count() * shape.area)) {}

  const TileShape& shape() const { return shape_; }
  // Tiles whose blocks are less than this far apart never displace each other.
  int64_t count() const { return held_.size(); }
  int64_t entry(uint32_t block) const { return block & last_entry_; }
  float* place(uint32_t block) const { return tiles_ + entry(block) * shape_.area; }

  // An identity tells a tile from all others of its tensor.
  bool holds(int64_t identity, uint32_t block) const { return held_[entry(block)] == identity; }

  // If true, the tile was not there, and the caller must now make it in its place.
  bool claim(int64_t identity, uint32_t block) {
    return std::exchange(held_[entry(block)], identity) != identity;
  }

 private:
  int64_t entries_within(int64_t blocks, int64_t budget) const {
    int64_t entries = 1;
    while (entries < blocks && 2 * entries * shape_.area * 4 <= budget) entries *= 2;
    return entries;
  }

  TileShape shape_;
  std::vector<int64_t> held_;
  uint32_t last_entry_;
  float* tiles_;
};

// One worker's tiles of one tensor of the chain, made when they are first asked for.
class TileCache {
 public:
  // `budget` is in bytes. There is always room for one tile.
  TileCache(const Dense& source, TileShape shape, int64_t budget, Executor& executor)
      : source_(source), entries_(shape, source.axis.blocks, budget, executor) {}

  int64_t stride() const { return entries_.shape().stride; }
  int64_t capacity() const { return entries_.count(); }

  const float* tile(int64_t sample, int64_t head, uint32_t block) {
    if (entries_.claim((sample * source_.heads + head) * source_.axis.blocks + block, block))
      entries_.shape().fill(block_patch(source_, sample, head, block), entries_.place(block));
    return entries_.place(block);
  }

 private:
  const Dense& source_;
  TileEntries entries_;
};

}  // namespace blocksparse::cpu
