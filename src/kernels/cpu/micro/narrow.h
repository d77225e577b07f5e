// The products of a narrow panel. A block of it has too little work to pay for a call of
// `multiply`, or to hide the wait for its operand. So one call takes all blocks, and prefetches as
// it goes.
#pragma once

#include "kernels/cpu/micro/multiply.h"

namespace blocksparse::cpu {
namespace {

// The sums of adjacent lanes: those of `a`, and then those of `b`.
template <int... kLane>
BS_INLINE Floats add_neighbors(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffle<(2 * kLane)...>(a, b) + shuffle<(2 * kLane + 1)...>(a, b);
}

// Adds up the kSpread lanes of each query, and stores one key's dot products in whole vectors.
template <int kSpread>
BS_INLINE void store_dots(const Floats (&sums)[2], float* to) {
  if constexpr (kSpread == 1) {
    store(to, sums[0]);
    store(to + kLanes, sums[1]);
  } else {
    const Floats pairs = add_neighbors(sums[0], sums[1], Lanes{});
    store(to, kSpread == 2 ? pairs : add_neighbors(pairs, Floats{}, Lanes{}));
  }
}

template <class Step, int kSpread>
void spread_dots(const NarrowDots product) {
  using Sums = TileOfWidth<2>;
  // Each step prefetches as much of the upcoming keys as it reads of the present ones.
  constexpr int kStepBytes = Sums::kRows * kSpread * sizeof(float);
  const int64_t steps = ceil_div(product.depth, kSpread);
  for (int n = 0; n < product.unit_count; ++n) {
    prefetch_ahead(*product.lookahead);
    for (int row = 0; row < kUnit; row += Sums::kRows) {
      const NarrowDots::Keys keys = product.units[n];
      float* dots = product.panel.data + (n * kUnit + row) * product.panel.stride;
      for (int column = 0; column < product.queries.stride; column += 2 * kLanes) {
        uintptr_t upcoming = reinterpret_cast<uintptr_t>(keys.upcoming + row * product.key_stride);
        const auto trickle = [&] {
          for (int at = 0; at < kStepBytes; at += kCacheLine) prefetch(nullptr, upcoming + at);
          upcoming += kStepBytes;
        };
        Sums sums;
        sums.template add_product<Step, kSpread>(
            keys.rows + row * product.key_stride, product.key_stride, kSpread,
            product.queries.data + column, product.queries.stride, steps, trickle);
        BS_UNROLL
        for (int r = 0; r < Sums::kRows; ++r)
          store_dots<kSpread>(sums.sums[r], dots + r * product.panel.stride + column);
      }
    }
  }
}

template <class Step>
void narrow_dots(const NarrowDots& product) {
  constexpr int kMostSpread = 2 * kLanes / kUnit;
  if (product.spread == kMostSpread) return spread_dots<Step, kMostSpread>(product);
  spread_dots<Step, ceil_div(kMostSpread, 2)>(product);
}

template <class Step, class Sums>
__attribute__((noinline)) void narrow_sums_of_band(const NarrowSums product, int64_t column) {
  for (int n = 0; n < product.unit_count; ++n) {
    prefetch_ahead(*product.lookahead);
    const NarrowSums::Keys keys = product.units[n];
    for (int row = 0; row < kUnit; row += Sums::kRows) {
      const float* weights = product.panel.data + (n * kUnit + row) * product.panel.stride;
      Sums sums;
      sums.template add_product<Step>(
          weights + keys.first, product.panel.stride, 1,
          product.queries.data + keys.first * product.queries.stride + column,
          product.queries.stride, keys.depth, [] {});
      const auto finish = [&](auto value) {
        sums.for_each([=](int r, int at, Floats sum) {
          const int64_t offset = (row + r) * product.sum_stride + column + at;
          prefetch(keys.upcoming, offset * sizeof(float));
          store(keys.sums + offset, value(keys.sums + offset, sum));
        });
      };
      if (keys.accumulate) {
        finish([](float* old, Floats sum) { return load(old) + sum; });
      } else {
        finish([](float*, Floats sum) { return sum; });
      }
    }
  }
}

template <class Step>
void narrow_sums(const NarrowSums& product) {
  for_each_band(product.columns, [&](auto tile, int64_t column) {
    narrow_sums_of_band<Step, decltype(tile)>(product, column);
  });
}

}  // namespace
}  // namespace blocksparse::cpu
