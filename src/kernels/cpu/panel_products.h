// The three shapes of product that the fused op makes with a panel of scores [keys, queries].
//
// They prefetch what the next tile of queries needs from the tensors, which gains up to 12%. They
// do not prefetch their own operands, which are mostly in the L2 cache: that cost up to 6%.
#pragma once

#include "kernels/cpu/key_tiles.h"
#include "kernels/cpu/row_walk.h"

namespace blocksparse::cpu {

// One worker's operand tiles of keys or of values.
inline KeyTiles key_tiles(const Attention& op, const Dense& source, Form form,
                          const Arithmetic& arithmetic, int lanes, Executor& executor) {
  return {op, source, TileShape(form, op.block_size(), source.size, arithmetic, lanes),
          most_key_blocks(op), executor};
}

// One operand tile for queries or their output gradients, or float32 sums of that shape.
class QueryOperand {
 public:
  QueryOperand(const Dense& source, Form form, const Arithmetic& arithmetic, int lanes,
               Executor& executor)
      : source_(source),
        shape_(form, source.axis.block_size, source.size, arithmetic, lanes),
        tile_{executor.scratch<float>(shape_.area), shape_.stride} {}

  void load(const QueryTile& queries) { shape_.fill(queries.patch(source_), tile_.data); }
  Tile tile() const { return tile_; }

 private:
  const Dense& source_;
  TileShape shape_;
  Tile tile_;
};

class PanelProducts {
 public:
  PanelProducts(const Arithmetic& arithmetic, int lanes, Executor& executor)
      : arithmetic_(arithmetic), lanes_(lanes), paired_(executor.scratch<float>(kPanelScores)) {}

  // Replaces what the products prefetch: `patches`, and the new keys and values of the tile `next`.
  void look_ahead(std::initializer_list<Patch> patches, const QueryTile& next, KeyTiles& keys,
                  KeyTiles& values) {
    lookahead_.count = 0;
    for (const Patch& patch : patches) expect(lookahead_, patch);
    next.for_each_block([&](uint32_t block) {
      keys.announce(next.sequence, block, lookahead_);
      values.announce(next.sequence, block, lookahead_);
    });
  }

  // panel = keys queriesᵀ.
  void dots(const RowWalk& walk, const QueryTile& tile, KeyTiles& keys, Tile transposed_queries,
            float* panel) {
    const int size = walk.panel().block_size, width = walk.panel().width;
    for (int n = 0; n < walk.panel().count; ++n) {
      const uint32_t block = walk.key_block(n);
      const Product::Term term{keys.tile(tile.sequence, block), transposed_queries.data,
                               words(keys.columns())};
      arithmetic_.multiply({&term,
                            1,
                            size,
                            width,
                            false,
                            keys.stride(),
                            transposed_queries.stride,
                            0,
                            {panel + n * size * width, width},
                            false,
                            nullptr,
                            &lookahead_});
    }
  }

  // sums = panelᵀ keys, plus what `sums` held times `rescale` if `accumulate`.
  void sum_over_keys(const RowWalk& walk, const QueryTile& tile, float* panel, KeyTiles& keys,
                     Tile sums, bool accumulate, const float* rescale) {
    const int size = walk.panel().block_size, width = walk.panel().width,
              count = walk.panel().count;
    const Tile weights = as_operand(arithmetic_.load_across, panel, count * size, width, width);
    Product::Term terms[kPanelKeys / 8];
    for (int n = 0; n < count; ++n) {
      terms[n] = {weights.data + n * words(size) * width,
                  keys.tile(tile.sequence, walk.key_block(n)), words(size)};
    }
    arithmetic_.multiply({terms, count, static_cast<int>(round_up(tile.run.count, 8)),
                          round_up(keys.columns(), lanes_), true, width, keys.stride(), 0, sums,
                          accumulate, rescale, &lookahead_});
  }

  // For each block n, target(n) += its rows of the panel times `queries`, which has `columns`.
  // A target gives its tile, and whether that holds a sum yet.
  template <class Target>
  void sum_over_queries(const RowWalk& walk, const QueryTile& tile, float* panel, Tile queries,
                        int64_t columns, Target target) {
    const int size = walk.panel().block_size, width = walk.panel().width,
              count = walk.panel().count;
    const Tile weights = as_operand(arithmetic_.load_along, panel, count * size, width,
                                    round_up(words(width), lanes_));
    for (int n = 0; n < count; ++n) {
      const auto [sums, accumulate] = target(n);
      const Product::Term term{weights.data + n * size * weights.stride, queries.data,
                               words(tile.run.count)};
      arithmetic_.multiply({&term, 1, size, round_up(columns, lanes_), false, weights.stride,
                            queries.stride, 0, sums, accumulate, nullptr, &lookahead_});
    }
  }

 private:
  int64_t words(int64_t depth) const { return arithmetic_.packing == 1 ? depth : (depth + 1) / 2; }

  Tile as_operand(Arithmetic::Load load, float* panel, int rows, int width, int64_t stride) const {
    if (arithmetic_.packing == 1) return {panel, width};
    load({{panel, DType::kFloat32}, width, rows, width}, {paired_, stride});
    return {paired_, stride};
  }

  const Arithmetic& arithmetic_;
  int lanes_;
  float* paired_;
  Lookahead lookahead_;
};

}  // namespace blocksparse::cpu
