// The three shapes of product that the fused op makes with a panel of scores [keys, lanes].
// Each leaves out the units of queries that see none of a run's keys.
//
// While they multiply, they prefetch the rows that the next tile of queries needs. Where the copies
// of the keys outgrow the caches, or a tile is narrow, they also fetch those for the next panel, a
// few bytes at a time: the *trickle*.
#pragma once

#include "kernels/cpu/attention/tiled/key_tiles.h"
#include "kernels/cpu/attention/tiled/query_columns.h"
#include "kernels/cpu/attention/tiled/row_walk.h"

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

inline bool prefetches_next_panel(const RowWalk& walk, const KeyTiles& keys) {
  return keys.are_far() || walk.tile().is_narrow();
}

class PanelProducts {
 public:
  PanelProducts(const Arithmetic& arithmetic, int lanes, Executor& executor)
      : arithmetic_(arithmetic), lanes_(lanes), paired_(executor.scratch<float>(kPanelScores)) {}

  // What the products prefetch.
  Lookahead& lookahead() { return lookahead_; }

  // panel = keys queriesᵀ.
  void dots(const RowWalk& walk, KeyTiles& keys, const QueryColumns& queries, float* panel) {
    KeyTiles::RunRows found[kPanelRuns];
    keys.find(walk, found);
    if (walk.tile().is_narrow()) return narrow_dots(walk, keys, found, queries, panel);
    const int width = walk.panel().width;
    Product::Term term{nullptr, nullptr, words(keys.columns())};
    Product product = product_of(&term, keys.stride(), queries.tile().stride);
    if (keys.are_far()) product.trickle = row_over(keys.stride(), term.depth * width);
    for (const KeyRun& run : walk) {
      term.a = found[&run - walk.begin()].rows;
      term.upcoming = found[&run - walk.begin()].upcoming;
      product.rows = walk.keys_before_end(run);
      for_each_stretch(in_whole_vectors(run.seeing, lanes_), 0, [&](int lane, int lane_count) {
        term.b = queries.tile().data + lane;
        product.columns = lane_count;
        product.c = {panel + lane, width};
        arithmetic_.multiply(product);
      });
      panel += run.keys * width;
    }
  }

  // A panel of floats as sum_over_keys takes it, and as Arithmetic::weigh leaves one.
  const float* across(const ScorePanel& panel, float* scores) const {
    return panel_operand(arithmetic_, arithmetic_.load_across, panel, scores,
                         {paired_, panel.width})
        .data;
  }

  // sums = panelᵀ keys, plus what `sums` held times `rescale` for the units that have started.
  void sum_over_keys(const RowWalk& walk, const float* panel, KeyTiles& keys, Tile sums,
                     const float* rescale) {
    const int width = walk.panel().width;
    KeyTiles::RunRows found[kPanelRuns];
    keys.find(walk, found);
    Units cuts = walk.started() ^ walk.started() << 1;
    for (const KeyRun& run : walk) cuts |= run.seeing ^ run.seeing << 1;
    Product::Term terms[kPanelRuns];
    Product product = product_of(terms, width, keys.stride());
    product.a_transposed = true;
    product.columns = round_up(keys.columns(), lanes_);
    if (walk.tile().is_narrow()) {
      product.upcoming_bytes = words(walk.begin()->keys) * keys.stride() * sizeof(float);
    } else if (keys.are_far()) {
      product.trickle = row_over(keys.stride(), product.columns * width);
    }
    for_each_stretch(walk.panel().seeing, cuts, [&](int lane, int lane_count) {
      const Units unit = units_of(lane, kUnit);
      const float* own = panel + lane;
      product.term_count = 0;
      for (const KeyRun& run : walk) {
        const auto [rows, upcoming] = found[&run - walk.begin()];
        const Product::Term term{own, rows, words(walk.keys_before_end(run)), upcoming};
        own += words(run.keys) * width;
        if (run.seeing & unit) terms[product.term_count++] = term;
      }
      product.rows = std::min(lane_count, walk.tile().lane_count - lane);
      product.c = {sums.data + lane * sums.stride, sums.stride};
      product.accumulate = walk.started() & unit;
      product.rescale = rescale ? rescale + lane : nullptr;
      arithmetic_.multiply(product);
    });
  }

  // Whether attend_to_full_panel takes this panel.
  bool is_full(const RowWalk& walk, const KeyTiles& keys, const KeyTiles& values) const {
    const Units all = units_of(0, kGroupPositions);
    const auto is_seen_whole = [=](const KeyRun& run) { return run.seeing == all && !run.masked; };
    return arithmetic_.attend_to_full_panel && walk.tile().lane_count == kGroupPositions &&
           std::all_of(walk.begin(), walk.end(), is_seen_whole) &&
           (walk.started() == 0 || walk.started() == all) && !walk.panel().dropout.is_on() &&
           !keys.are_far() && !values.are_far();
  }

  // `dots`, Arithmetic::weigh and sum_over_keys in one.
  void attend_to_full_panel(const RowWalk& walk, KeyTiles& keys, const QueryColumns& queries,
                            float* panel, const float* biases, RunningSoftmax running,
                            KeyTiles& values, Tile sums) {
    KeyTiles::RunRows key_rows[kPanelRuns], value_rows[kPanelRuns];
    keys.find(walk, key_rows);
    values.find(walk, value_rows);
    Product::Term of_keys[kPanelRuns], of_values[kPanelRuns];
    const float* weights = panel;
    for (const KeyRun& run : walk) {
      const int n = &run - walk.begin();
      of_keys[n] = {key_rows[n].rows, queries.tile().data, words(keys.columns()),
                    key_rows[n].upcoming};
      of_values[n] = {weights, value_rows[n].rows, words(run.keys)};
      weights += words(run.keys) * kGroupPositions;
    }
    Product first = product_of(of_keys, keys.stride(), queries.tile().stride);
    first.c = {panel, kGroupPositions};
    Product second = product_of(of_values, kGroupPositions, values.stride());
    second.term_count = walk.panel().run_count;
    second.rows = kGroupPositions;
    second.columns = round_up(values.columns(), lanes_);
    second.a_transposed = true;
    second.c = sums;
    second.accumulate = walk.started() != 0;
    second.rescale = running.rescale;
    arithmetic_.attend_to_full_panel(walk.panel(), first, biases, running, second);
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
    // The weights are only broadcast, so their rows need not be whole vectors, and can be made as
    // one.
    ScorePanel one_row = walk.panel();
    one_row.width *= std::exchange(one_row.keys, 1);
    Tile weights{
        panel_operand(arithmetic_, arithmetic_.load_along, one_row, panel, {paired_, 0}).data,
        words(walk.panel().width)};
    columns = round_up(columns, lanes_);
    if (walk.tile().is_narrow()) return narrow_sums(walk, weights, queries, columns, targets);
    Product::Term terms[kGroupPositions / kUnit];
    Product product = product_of(terms, weights.stride, queries.stride);
    product.columns = columns;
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
      product.rows = walk.keys_before_end(run);
      product.c = targets->sums;
      product.accumulate = targets++->accumulate;
      arithmetic_.multiply(product);
      weights.data += run.keys * weights.stride;
    }
  }

 private:
  void narrow_dots(const RowWalk& walk, const KeyTiles& keys, const KeyTiles::RunRows* found,
                   const QueryColumns& queries, float* panel) {
    NarrowDots::Keys units[kPanelRuns];
    const int64_t stride = keys.stride();
    int count = 0;
    for (const KeyRun& run : walk) {
      const auto [rows, upcoming] = *found++;
      for (int key = 0; key < run.keys; key += kUnit)
        units[count++] = {rows + key * stride, upcoming + key * stride};
    }
    arithmetic_.narrow_dots({units,
                             count,
                             stride,
                             words(keys.columns()),
                             queries.tile(),
                             queries.spread(),
                             {panel, walk.panel().width},
                             &lookahead_});
  }

  void narrow_sums(const RowWalk& walk, Tile weights, Tile queries, int64_t columns,
                   const Target* targets) {
    NarrowSums::Keys units[kPanelRuns];
    const int64_t stride = targets->sums.stride;
    int count = 0;
    for (const KeyRun& run : walk) {
      // Of at most two units, those that see a run are adjacent.
      const int first = words(run.seeing & 1 ? 0 : kUnit);
      const int end = words(std::min(run.seeing & 2 ? 2 * kUnit : kUnit, walk.tile().lane_count));
      const Target& target = *targets++;
      for (int key = 0; key < run.keys; key += kUnit) {
        units[count++] = {target.sums.data + key * stride, target.upcoming + key * stride, first,
                          end - first, target.accumulate};
      }
    }
    arithmetic_.narrow_sums({units, count, stride, columns, weights, queries, &lookahead_});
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

  const Arithmetic& arithmetic_;
  int lanes_;
  float* paired_;
  Lookahead lookahead_;
};

}  // namespace blocksparse::cpu
