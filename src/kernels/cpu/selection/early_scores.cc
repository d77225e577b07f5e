#include "kernels/cpu/selection/early_scores.h"

#include "kernels/cpu/selection/panels.h"
#include "kernels/cpu/selection/rows.h"

namespace blocksparse::cpu {
namespace {

int64_t rows_per_key_head(const Attention& op) {
  return op.selection.rows * (op.selection.heads / op.k.heads);
}

}  // namespace

bool EarlyScores::serve(const Attention& op) { return 2 * rows_per_key_head(op) <= op.k.size; }

EarlyScores::EarlyScores(const TopBlocks& top, const KeyPlaces& places, const Microkernels& kernels,
                         Executor& executor)
    : op_(top.op), rows_(rows_per_key_head(op_)) {
  // A product has spare rows. Their queries are the next key head's, or these last ones.
  const int64_t all_rows = op_.batch * op_.k.heads * rows_;
  const auto tile = [&](int64_t rows, int64_t stride) {
    return Tile{executor.scratch<float>(rows * stride), stride};
  };
  queries_ = tile(all_rows + kRowsPerProduct, round_up(op_.q.size, kernels.lanes));
  scores_ = tile(all_rows, round_up(places.most(), kPlacesPerTask) + kScoreMargin);
  std::fill_n(queries_.data, (all_rows + kRowsPerProduct) * queries_.stride, 0.f);
  average_queries(top, kernels, executor);

  average_keys(op_.k, op_.batch, places, kernels, executor, [&] {
    const Tile transposed = tile(op_.k.size, kPlacesPerTask);
    const Tile products = tile(round_up(rows_, kRowsPerProduct), kPlacesPerTask);
    return [&, transposed, products](const SomeKeyMeans& means) {
      kernels.floats.load_transposed(means.rows, transposed);
      const Product::Term term{of_key_head(queries_, means.key_head).data, transposed.data,
                               op_.k.size};
      kernels.floats.multiply(product_of(term, queries_.stride, rows_, transposed.stride,
                                         round_up(means.rows.rows, kernels.lanes), products));
      float* scores = of_key_head(scores_, means.key_head).data + means.first_place;
      for (int64_t row = 0; row < rows_; ++row)
        std::copy_n(products.data + row * products.stride, means.rows.rows,
                    scores + row * scores_.stride);
    };
  });
}

void EarlyScores::average_queries(const TopBlocks& top, const Microkernels& kernels,
                                  Executor& executor) {
  const Selection& wanted = op_.selection;
  const double elements = 1.0 * op_.batch * op_.q.axis.length * op_.q.heads * op_.q.size;
  parallel_for(executor, op_.batch * wanted.heads, kWorkPerAveragedElement * elements, [&] {
    return [&, means = QueryMeans(top, kernels, executor)](int64_t task) mutable {
      for_each_sequence_in(op_, task / wanted.heads, task % wanted.heads, 0, wanted.rows,
                           [&](const Sequence& sequence, int row, int rows) {
                             means.average(sequence, row, rows, queries(sequence, row));
                           });
    };
  });
}

Tile EarlyScores::from(Tile all, const Sequence& sequence, int row) const {
  const Selection& wanted = op_.selection;
  const int64_t head = sequence.head % op_.heads_per_key_head / wanted.sharers;
  const Tile own = of_key_head(all, key_head_of(sequence));
  return {own.data + (head * wanted.rows + row) * own.stride, own.stride};
}

}  // namespace blocksparse::cpu
