// The operands of a ChunkWalk's panels [keys, lanes], and the three shapes of product with them.
#pragma once

#include "kernels/cpu/attention/per_query/walk.h"
#include "kernels/cpu/runtime/tile_cache.h"

namespace blocksparse::cpu {

// A part of each member's record: its row of a tensor as an operand, or float32 sums.
struct Field {
  int64_t offset, columns, words;  // the last in whole vectors
  int packing;

  Field(int64_t offset, const Dense& like, const Arithmetic& arithmetic, int lanes)
      : offset(offset),
        columns(like.size),
        words(round_up(ceil_div(columns, arithmetic.packing), lanes)),
        packing(arithmetic.packing) {}

  int64_t end() const { return offset + words; }
  Tile in(Tile records) const { return {records.data + offset, records.stride}; }
  // With a row for each query of a chunk.
  Tile of_head(Tile records, const Chunk& chunk, int head) const {
    return {records.data + head * records.stride + offset, records.stride * chunk.heads};
  }
  // Of a tile that holds such rows.
  Patch as_patch(Tile tile, int64_t rows) const {
    const DType dtype = packing == 1 ? DType::kFloat32 : DType::kBFloat16;
    return {{tile.data, dtype}, tile.stride * packing, rows, columns};
  }

  void clear(Tile records, int members) const {
    for (int64_t n = 0; n < members; ++n)
      std::fill_n(records.data + n * records.stride + offset, words, 0.f);
  }
};

// The current block of k or v.
class BlockOperand {
 public:
  BlockOperand(const Dense& source, Form form, const Arithmetic& arithmetic, int lanes,
               Executor& executor)
      : source_(source),
        shape_(form, source.axis.block_size, source.size, arithmetic, lanes),
        data_(executor.scratch<float>(shape_.area)) {}

  void load(const ChunkWalk& walk, const Choosers::List& list) {
    shape_.fill(walk.key_rows(list, source_), data_);
  }
  Tile tile() const { return {data_, shape_.stride}; }

 private:
  const Dense& source_;
  TileShape shape_;
  float* data_;
};

class GatheredProducts {
 public:
  // For fields of up to `words`.
  GatheredProducts(int64_t words, const Arithmetic& arithmetic, const Microkernels& kernels,
                   Executor& executor)
      : arithmetic_(arithmetic),
        kernels_(kernels),
        transposed_(executor.scratch<float>(words * kGroupPositions)),
        paired_(executor.scratch<float>(kMostBlockSize * kGroupPositions)),
        across_(executor.scratch<float>((words + kernels.lanes) * kGroupPositions)) {}

  // panel = keys fieldᵀ. Unless `copy` has no data, it gets the lanes' rows of the field.
  void dots(ChunkWalk& walk, Tile keys, const Field& field, float* panel, Tile copy = {}) {
    const int width = walk.panel().width;
    kernels_.gather_transposed(field.in(walk.records()), walk.members(), width, field.words,
                               {transposed_, width}, copy);
    const Product::Term term{keys.data, transposed_, words(field.columns)};
    Product product = product_of(walk, term, keys.stride, width);
    product.rows = walk.panel().keys;
    product.columns = width;
    product.c = {panel, width};
    arithmetic_.multiply(product);
  }

  // A panel of floats as sum_over_keys takes it, and as Arithmetic::weigh leaves one.
  const float* across(const ScorePanel& panel, float* scores) const {
    return panel_operand(arithmetic_, arithmetic_.load_across, panel, scores,
                         {paired_, panel.width})
        .data;
  }

  // sums = sums * rescale + panelᵀ keys. `rescale` is null, or has a factor for each lane.
  void sum_over_keys(ChunkWalk& walk, const float* panel, Tile keys, const Field& sums,
                     const float* rescale) {
    const int width = walk.panel().width;
    const Product::Term term{panel, keys.data, words(walk.panel().keys)};
    Product product = product_of(walk, term, width, keys.stride);
    product.a_transposed = true;
    product.rows = walk.used_lanes();
    product.columns = sums.words;
    product.c = sums.in(walk.records());
    product.c_rows = walk.members();
    product.accumulate = true;
    product.rescale = rescale;
    arithmetic_.multiply(product);
  }

  // sums += panel rows, for the copy that dots() made of a field's rows.
  void sum_over_queries(ChunkWalk& walk, float* panel, const Field& field, Tile rows, Tile sums) {
    const int width = walk.panel().width, lanes = kernels_.lanes;
    const int64_t columns = round_up(field.columns, lanes);
    if (arithmetic_.packing > 1) {
      arithmetic_.load_across(field.as_patch(rows, width), {across_, columns});
      rows = {across_, columns};
    }
    const Tile weights = panel_operand(arithmetic_, arithmetic_.load_along, walk.panel(), panel,
                                       {paired_, round_up(words(width), lanes)});
    const Product::Term term{weights.data, rows.data, words(walk.used_lanes())};
    Product product = product_of(walk, term, weights.stride, rows.stride);
    product.rows = walk.panel().keys;
    product.columns = columns;
    product.c = sums;
    product.accumulate = true;
    arithmetic_.multiply(product);
  }

 private:
  int64_t words(int64_t depth) const { return arithmetic_.words(depth); }

  static Product product_of(ChunkWalk& walk, const Product::Term& term, int64_t a_stride,
                            int64_t b_stride) {
    Product product;
    product.terms = &term;
    product.a_stride = a_stride;
    product.b_stride = b_stride;
    product.lookahead = &walk.lookahead();
    return product;
  }

  const Arithmetic& arithmetic_;
  const Microkernels& kernels_;
  float *transposed_, *paired_, *across_;
};

}  // namespace blocksparse::cpu
