// The three shapes of product that the fused op makes with a panel of scores [keys, lanes].
// Each leaves out the units of queries that see none of a run's keys.
//
// While they multiply, they prefetch the rows that the next tile of queries needs. For a narrow
// panel they also prefetch their own next operand. Where the copies of the keys outgrow the caches,
// the inner loop fetches those for the next panel a few bytes at a time: the *trickle*.
#pragma once

#include "kernels/cpu/attention/tiled/key_tiles.h"
#include "kernels/cpu/attention/tiled/row_walk.h"
#include "kernels/cpu/runtime/prefetch.h"

namespace blocksparse::cpu {

// Calls visit(first lane, lanes) for each stretch of adjacent `units` that has no cut inside. A
// cut lies before its unit.
template <class Visit>
void for_each_stretch(Units units, Units cuts, Visit visit) {
  for (const Units ends = cuts | ~units; units != 0;) {
    const int first = __builtin_ctz(units), count = 1 + __builtin_ctz(ends >> (first + 1));
    visit(first * kUnit, count * kUnit);
    units &= ~0u << (first + count);
  }
}

class PanelProducts {
 public:
  PanelProducts(const Arithmetic& arithmetic, int lanes, Executor& executor)
      : arithmetic_(arithmetic), lanes_(lanes), paired_(executor.scratch<float>(kPanelScores)) {}

  // What the products prefetch.
  Lookahead& lookahead() { return lookahead_; }

  // panel = keys queriesᵀ.
  void dots(const RowWalk& walk, KeyTiles& keys, Tile transposed_queries, float* panel) {
    const int width = walk.panel().width, count = walk.panel().run_count;
    const KeyRun* runs = walk.begin();
    const float* key_rows[kPanelRuns];
    for (int n = 0; n < count; ++n) key_rows[n] = rows_of(walk, runs[n], keys, 1);
    Product::Term term{nullptr, nullptr, words(keys.columns())};
    Product product = product_of(&term, keys.stride(), transposed_queries.stride);
    if (keys.are_far()) product.trickle = row_over(keys.stride(), term.depth * width);
    for (int n = 0; n < count; ++n) {
      const Units seeing = runs[n].seeing;
      term.upcoming = rows_after(walk, runs[n], keys, 1);
      term.a = key_rows[n];
      product.rows = runs[n].keys;
      if (is_narrow(walk) && n + 1 < count)
        prefetch(key_rows[n + 1], runs[n + 1].keys * keys.stride());
      for_each_stretch(in_whole_vectors(seeing, lanes_), 0, [&](int lane, int lane_count) {
        term.b = transposed_queries.data + lane;
        product.columns = lane_count;
        product.c = {panel + lane, width};
        arithmetic_.multiply(product);
      });
      panel += product.rows * width;
    }
  }

  // sums = panelᵀ keys, plus what `sums` held times `rescale` for the units that have started.
  void sum_over_keys(const RowWalk& walk, float* panel, KeyTiles& keys, Tile sums,
                     const float* rescale) {
    const int width = walk.panel().width;
    const Tile weights =
        panel_operand(arithmetic_, arithmetic_.load_across, walk.panel(), panel, {paired_, width});
    const float* key_rows[kPanelRuns];
    Units cuts = walk.started() ^ walk.started() << 1;
    for (const KeyRun& run : walk) {
      key_rows[&run - walk.begin()] = rows_of(walk, run, keys, arithmetic_.packing);
      cuts |= run.seeing ^ run.seeing << 1;
    }
    Product::Term terms[kPanelRuns];
    Product product = product_of(terms, width, keys.stride());
    product.a_transposed = true;
    product.columns = round_up(keys.columns(), lanes_);
    if (keys.are_far()) product.trickle = row_over(keys.stride(), product.columns * width);
    for_each_stretch(walk.panel().seeing, cuts, [&](int lane, int lane_count) {
      const Units unit = units_of(lane, kUnit);
      const float* own = weights.data + lane;
      product.term_count = 0;
      for (const KeyRun& run : walk) {
        const Product::Term term{own, key_rows[&run - walk.begin()], words(run.keys),
                                 rows_after(walk, run, keys, arithmetic_.packing)};
        own += term.depth * width;
        if (run.seeing & unit) terms[product.term_count++] = term;
      }
      product.rows = lane_count;
      product.c = {sums.data + lane * sums.stride, sums.stride};
      product.accumulate = walk.started() & unit;
      product.rescale = rescale ? rescale + lane : nullptr;
      arithmetic_.multiply(product);
    });
  }

  // Where a run's sums over the queries go, and whether that holds a sum yet.
  struct Target {
    Tile sums;
    bool accumulate;
    const float* upcoming = nullptr;  // other sums, to prefetch
  };

  // For each run, its target += its rows of the panel times `queries`, which has `columns`.
  void sum_over_queries(const RowWalk& walk, float* panel, Tile queries, int64_t columns,
                        const Target* targets) {
    const int64_t stride = round_up(words(walk.panel().width), lanes_);
    Tile weights =
        panel_operand(arithmetic_, arithmetic_.load_along, walk.panel(), panel, {paired_, stride});
    Product::Term terms[kGroupPositions / kUnit];
    Product product = product_of(terms, weights.stride, queries.stride);
    product.columns = round_up(columns, lanes_);
    for (const KeyRun& run : walk) {
      product.term_count = 0;
      for_each_stretch(run.seeing, 0, [&](int lane, int lane_count) {
        terms[product.term_count++] = {
            weights.data + words(lane), queries.data + words(lane) * queries.stride,
            words(std::min(lane_count, walk.tile().lane_count - lane)), targets->upcoming};
      });
      product.trickle = targets->upcoming ? row_over(targets->sums.stride,
                                                     product.columns * words(walk.panel().width))
                                          : 0;
      if (is_narrow(walk) && &run + 1 != walk.end())
        prefetch(targets[1].sums.data, (&run + 1)->keys * targets[1].sums.stride);
      product.rows = run.keys;
      product.c = targets->sums;
      product.accumulate = targets++->accumulate;
      arithmetic_.multiply(product);
      weights.data += run.keys * weights.stride;
    }
  }

 private:
  static bool is_narrow(const RowWalk& walk) { return walk.panel().width <= kNarrowPanelLanes; }

  static void prefetch(const float* first, int64_t count) {
    constexpr int kLineFloats = kCacheLine / sizeof(float);
    _Pragma("GCC unroll 4") for (int64_t at = 0; at < count; at += kLineFloats)
        __builtin_prefetch(first + at);
  }

  int64_t words(int64_t depth) const { return arithmetic_.words(depth); }

  Product product_of(const Product::Term* terms, int64_t a_stride, int64_t b_stride) {
    Product product;
    product.terms = terms;
    product.a_stride = a_stride;
    product.b_stride = b_stride;
    product.lookahead = &lookahead_;
    return product;
  }

  // The trickle that fetches a row of a tile within so many multiply-adds.
  static float row_over(int64_t stride, int64_t multiply_adds) {
    return static_cast<float>(stride * sizeof(float)) / multiply_adds;
  }

  // A run's part of its block's tile, a row of which holds `keys_per_row` keys.
  BS_INLINE const float* rows_of(const RowWalk& walk, const KeyRun& run, KeyTiles& keys,
                                 int keys_per_row) const {
    return keys.tile(walk, run) + offset_of(walk, run, keys, keys_per_row);
  }
  // The same part of the tile a panel later, if that is worth prefetching.
  BS_INLINE const float* rows_after(const RowWalk& walk, const KeyRun& run, const KeyTiles& keys,
                                    int keys_per_row) const {
    if (!keys.are_far()) return nullptr;
    return keys.place(walk.block_after(run)) + offset_of(walk, run, keys, keys_per_row);
  }
  BS_INLINE int64_t offset_of(const RowWalk& walk, const KeyRun& run, const KeyTiles& keys,
                              int keys_per_row) const {
    const int key = walk.row_in_block(run);
    return (keys_per_row == 1 ? key : words(key)) * keys.stride();
  }

  const Arithmetic& arithmetic_;
  int lanes_;
  float* paired_;
  Lookahead lookahead_;
};

}  // namespace blocksparse::cpu
