// One operand tile for queries or their output gradients, or float32 sums of that shape.
#pragma once

#include "kernels/cpu/attention/tiled/query_tile.h"
#include "kernels/cpu/runtime/tile_cache.h"

namespace blocksparse::cpu {

// The most lanes that a tile of the call has.
inline int most_lanes(const Attention& op) {
  const int blocks = op.is_reordered() ? op.queries.blocks : op.query_blocks();
  return std::min(kGroupPositions, std::max(1, blocks) * op.block_size());
}

// Asks for a tile's rows of a tensor to be prefetched.
inline void expect(Lookahead& lookahead, const QueryTile& tile, const Dense& dense) {
  if (tile.is_contiguous) return expect(lookahead, tile.patch(dense));
  const Rows rows = tile.sequence.query_rows(dense);
  for (const QueryTile::Member& member : tile) {
    const Extent& queries = member.queries;
    if (const uint32_t* tokens = tile.tokens_of(member)) {
      expect(lookahead, rows, tokens, tile.filled_of(member));
    } else {
      expect(lookahead,
             {rows.at(queries.row_of(queries.first)), rows.stride(), queries.count, rows.size});
    }
  }
}

// A tensor's rows are read once, into the form kAlong, and other forms are made from that.
class QueryOperand {
 public:
  QueryOperand(const Attention& op, const Dense& source, Form form, const Arithmetic& arithmetic,
               int lanes, Executor& executor)
      : source_(source),
        form_(form),
        arithmetic_(arithmetic),
        lanes_(lanes),
        data_(executor.scratch<float>(shape(most_lanes(op)).area)) {}

  // Lanes that have no query are 0.
  void load(const QueryTile& tile) { load(tile.patch(source_)); }
  void load(const Patch& rows) {
    make_room(rows.rows);
    shape(lane_count_).fill(rows, data_);
  }
  // It then holds anything.
  void make_room(int lane_count) {
    lane_count_ = round_up(lane_count, kUnit);
    stride_ = shape(lane_count_).stride;
  }

  Tile tile() const { return {data_, stride_}; }
  // For the form kAlong.
  Patch rows() const {
    const DType dtype = arithmetic_.packing == 1 ? DType::kFloat32 : DType::kBFloat16;
    return {{data_, dtype}, stride_ * arithmetic_.packing, lane_count_, source_.size};
  }

 private:
  TileShape shape(int lane_count) const {
    return {form_, lane_count, source_.size, arithmetic_, lanes_};
  }

  const Dense& source_;
  Form form_;
  const Arithmetic& arithmetic_;
  int lanes_;
  float* data_;
  int lane_count_ = 0;
  int64_t stride_ = 0;
};

}  // namespace blocksparse::cpu
