// A sum of small matrix products: the inner loop of the three matmuls.
#pragma once

#include "kernels/cpu/micro/microkernels.h"
#include "kernels/cpu/micro/register_tile.h"

namespace blocksparse::cpu {
namespace {

__attribute__((noinline)) void prefetch_some_rows(Lookahead& lookahead) {
  for (int64_t left = lookahead.pace; left > 0 && lookahead.count > 0;) {
    Lookahead::Rows& rows = lookahead.pending[lookahead.count - 1];
    const int64_t end = clamp(rows.done + left, 0, rows.count);
    for (int64_t r = rows.done; r < end; ++r)
      prefetch_row(rows.first, (rows.numbers ? rows.numbers[r] : r) * rows.stride, rows.bytes);
    left -= end - rows.done;
    rows.done = end;
    if (end == rows.count) --lookahead.count;
  }
}

BS_INLINE void prefetch_ahead(Lookahead& lookahead) {
  ++lookahead.tiles;
  if (lookahead.count > 0) prefetch_some_rows(lookahead);
}

template <class Sums>
BS_INLINE void add_to_picked_rows(const Sums& sums, Tile c, const uint32_t* numbers,
                                  const float* rescale) {
  BS_UNROLL
  for (int r = 0; r < Sums::kRows; ++r) {
    float* row = c.data + numbers[r] * c.stride;
    const Floats factor = splat(rescale ? rescale[r] : 1);
    BS_UNROLL
    for (int v = 0; v < Sums::kVectors; ++v)
      store(row + v * kLanes, load(row + v * kLanes) * factor + sums.sums[r][v]);
  }
}

template <class Step, class Sums, bool kTransposed, bool kTrickles>
__attribute__((noinline)) void multiply_band(const Product& product, int64_t column) {
  const int64_t a_row = kTransposed ? 1 : product.a_stride;
  const int64_t a_step = kTransposed ? product.a_stride : 1;
  // The first band spreads the prefetches over its tiles.
  const bool prefetches = column == 0 && product.upcoming_bytes > 0;
  const int share = prefetches ? product.upcoming_bytes * Sums::kRows / product.rows : 0;
  // In bytes for each step of the depth: this tile's part, and that of the tiles before it.
  constexpr int kColumns = Sums::kVectors * kLanes;
  const int64_t pace = product.trickle * (Sums::kRows * kColumns) + 0.5f;
  int64_t trickled = product.trickle * (column * product.rows);
  for (int row = 0; row < product.rows; row += Sums::kRows, trickled += pace) {
    if (product.lookahead) prefetch_ahead(*product.lookahead);
    Sums sums;
    for (int t = 0; t < product.term_count; ++t) {
      const Product::Term& term = product.terms[t];
      for (int at = 0; at < share; at += kCacheLine) {
        prefetch(term.upcoming, row / Sums::kRows * share + at);
      }
      uintptr_t upcoming = reinterpret_cast<uintptr_t>(term.upcoming) + trickled * term.depth;
      const auto trickle = [&] {
        if (kTrickles) prefetch(nullptr, upcoming), upcoming += pace;
      };
      sums.template add_product<Step>(term.a + row * a_row, a_row, a_step, term.b + column,
                                      product.b_stride, term.depth, trickle);
    }
    const Tile c{product.c.data + row * product.c.stride + column, product.c.stride};
    const float* rescale = product.rescale ? product.rescale + row : nullptr;
    const auto finish = [&](auto value) {
      sums.for_each([=](int r, int at, Floats sum) {
        float* target = c.data + r * c.stride + at;
        store(target, value(r, target, sum));
      });
    };
    if (!product.accumulate) {
      finish([](int, float*, Floats sum) { return sum; });
    } else if (product.c_rows) {
      add_to_picked_rows(sums, {product.c.data + column, c.stride}, product.c_rows + row, rescale);
    } else if (!rescale) {
      finish([](int, float* old, Floats sum) { return load(old) + sum; });
    } else {
      finish([=](int r, float* old, Floats sum) { return load(old) * rescale[r] + sum; });
    }
  }
}

template <class Step>
void multiply(const Product& product) {
  for_each_band(product.columns, [&](auto tile, int64_t column) {
    const auto band = [&](auto trickles) {
      using Sums = decltype(tile);
      constexpr bool kTrickles = decltype(trickles)::value;
      product.a_transposed ? multiply_band<Step, Sums, true, kTrickles>(product, column)
                           : multiply_band<Step, Sums, false, kTrickles>(product, column);
    };
    product.trickle > 0 ? band(std::true_type{}) : band(std::false_type{});
  });
}

}  // namespace
}  // namespace blocksparse::cpu
