// What goes by the distance of a panel's queries and keys: relative_bias, and the sums for its
// gradient and for ALiBi's.
#pragma once

#include "kernels/cpu/micro/scoring.h"

namespace blocksparse::cpu {
namespace {

// Whether its queries are adjacent tokens, and so are the keys of each run.
BS_INLINE bool has_adjacent_lags(const Column& column) {
  if (column.panel.key_tokens) return false;
  const Integers lanes = bit_cast<Integers>(lane_numbers(Lanes{}));
  return bits_of(column.tokens - column.tokens[0] != lanes) == 0;
}

template <int... kLane>
BS_INLINE Floats reversed(Floats x, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLanes - 1 - kLane)...>(x, x);
}

template <int... kLane>
BS_INLINE Floats gather(const float* from, Integers at, std::integer_sequence<int, kLane...>) {
  return Floats{from[at[kLane]]...};
}

template <bool kAccumulate>
BS_INLINE void look_up_column(const Column column, RelativeBias relative, float* biases) {
  // Puts entries(n) into the row of each key n of a unit.
  const auto put = [&](int64_t at, auto entries) {
    BS_UNROLL
    for (int n = 0; n < kUnit; ++n, at += column.panel.width) {
      const Floats entry = entries(n);
      store(biases + at, kAccumulate ? with_entry(load(biases + at), entry) : entry);
    }
  };
  const bool are_adjacent = has_adjacent_lags(column);
  const int last = 2 * relative.reach;
  column.for_each_key(kUnit, [&](int64_t at, int key) {
    if (are_adjacent) {
      // The entries of the unit's corners, before clipping.
      const int low = key - column.tokens[kLanes - 1] + relative.reach;
      const int high = low + (kLanes - 1) + (kUnit - 1);
      if (high <= 0 || low >= last) {
        const Floats end = splat(relative.values[high <= 0 ? 0 : last]);
        return put(at, [end](int) { return end; });
      }
      if (low >= 0 && high <= last)
        return put(at, [&](int n) { return reversed(load(relative.values + low + n), Lanes{}); });
    }
    put(at, [&](int n) {
      return gather(relative.values,
                    relative.index(column.tokens, key_token(column.panel, key + n)), Lanes{});
    });
  });
}

void look_up_relative(const ScorePanel& panel, RelativeBias relative, float* biases,
                      bool accumulate) {
  for_each_column(panel, [=](const Column column) {
    accumulate ? look_up_column<true>(column, relative, biases)
               : look_up_column<false>(column, relative, biases);
  });
}

using Doubles = double __attribute__((vector_size(2 * BS_VECTOR_BYTES)));

BS_INLINE void add_to(double* sums, Floats x) {
  Doubles held;
  std::memcpy(&held, sums, sizeof held);
  held += __builtin_convertvector(x, Doubles);
  std::memcpy(sums, &held, sizeof held);
}

// Lane i is lane i + kShift of `x`, or 0 if there is none.
template <int kShift, int... kLane>
BS_INLINE Floats shifted(Floats x, std::integer_sequence<int, kLane...>) {
  return shuffle<(0 <= kLane + kShift && kLane + kShift < kLanes ? kLane + kShift : kLanes)...>(
      x, Floats{});
}

// Adjacent queries and a unit of adjacent keys have a lag for each diagonal. The first is that of
// the first query and the last key.
constexpr int kDiagonalVectors = ceil_div(kLanes + kUnit - 1, kLanes);
static_assert(kDiagonalVectors * kLanes <= LagSums::kMargin);

// Sums them in registers: a load that partly overlaps the last key's store would wait for it.
template <int kVector = 0, int... kKey>
BS_INLINE void add_diagonals(const float* terms, int width, double* sums,
                             std::integer_sequence<int, kKey...> keys) {
  constexpr int kFirst = kVector * kLanes - (kUnit - 1);
  add_to(sums + kVector * kLanes,
         (... + shifted<kFirst + kKey>(load(terms + kKey * width), Lanes{})));
  if constexpr (kVector + 1 < kDiagonalVectors)
    add_diagonals<kVector + 1>(terms, width, sums, keys);
}

void sum_by_lag(const ScorePanel& panel, const float* terms, LagSums sums) {
  const int last = sums.most - sums.least;
  for_each_column(panel, [=](const Column column) {
    const Integers tokens = column.tokens - sums.least;
    if (has_adjacent_lags(column)) {
      return column.for_each_key(kUnit, [&](int64_t at, int key) {
        const int first = clamp(tokens[0] - (key + kUnit - 1), -LagSums::kMargin, last);
        add_diagonals(terms + at, column.panel.width, sums.at_least + first,
                      std::make_integer_sequence<int, kUnit>{});
      });
    }
    // Past the ends each lane has a sum of its own, so that none waits for another.
    const Integers lanes = bit_cast<Integers>(lane_numbers(Lanes{}));
    const Integers low = -lanes, high = last + lanes;
    column.for_each_key(1, [&](int64_t at, int position) {
      const Integers lags = tokens - key_token(column.panel, position);
      const Integers places = lags < low ? low : lags > high ? high : lags;
      BS_UNROLL
      for (int n = 0; n < kLanes; ++n) sums.at_least[places[n]] += terms[at + n];
    });
  });
}

double sum_times_distance(const ScorePanel& panel, const float* terms) {
  double by_lane[kLanes] = {}, total = 0;
  for_each_column(panel, [&](const Column column) {
    Floats sum{};
    column.for_each_key(1, [&](int64_t at, int position) {
      const Integers lags = column.tokens - key_token(column.panel, position);
      sum += load(terms + at) * VectorMath::real(lags < 0 ? -lags : lags);
    });
    add_to(by_lane, sum);
  });
  for (const double sum : by_lane) total += sum;
  return total;
}

}  // namespace
}  // namespace blocksparse::cpu
