// Attention to one run of keys, for the queries of a tile that keep it. The keys lie along the
// lanes, so the queries can be any rows, and need not be gathered.
#pragma once

#include "kernels/cpu/attention/tolerance/microkernels.h"
#include "kernels/cpu/micro/decoding.h"
#include "kernels/cpu/micro/register_tile.h"

namespace blocksparse::cpu {
namespace {

constexpr int kRunVectors = kRunKeys / kLanes;
// Of a register tile: its sums for each query, and its most queries.
constexpr int kKeptVectors = kRegisters / 8 < kRunVectors ? kRunVectors : kRegisters / 8;
constexpr int kKeptQueries = (kRegisters - 2) / kKeptVectors - 1;

// Covers `count` queries with visit(first, constant number of them), in groups of about one size.
template <int kQueries = kKeptQueries, class Visit>
BS_INLINE void in_groups(int first, int count, Visit visit) {
  // Two smaller groups are faster than a full one and a very small one.
  while (count - first >= kQueries &&
         (count - first == kQueries || count - first >= kQueries + kQueries / 2)) {
    visit(first, std::integral_constant<int, kQueries>{});
    first += kQueries;
  }
  if constexpr (kQueries > 1) {
    if (first < count) in_groups<kQueries - 1>(first, count, visit);
  }
}

BS_INLINE void prefetch_words(const float* first, int count) {
  BS_UNROLL
  for (int at = 0; at < count * int{sizeof(float)}; at += kCacheLine) prefetch(first, at);
}

// Each sum takes every kSteps-th step of the depth. That order is the same for any kQueries, so a
// query's bits do not depend on which others keep the run.
template <class Step, int kQueries>
BS_INLINE void dots_of_group(const KeptRun& run, const uint8_t* lanes, const float* upcoming,
                             float* dots) {
  constexpr int kSteps = kKeptVectors / kRunVectors;
  const float* rows[kQueries];
  BS_UNROLL
  for (int r = 0; r < kQueries; ++r) rows[r] = run.queries.data + lanes[r] * run.queries.stride;
  Floats sums[kQueries][kKeptVectors] = {};
  const float* keys = run.keys;
  for (int64_t k = 0, depth = run.depth; k < depth; k += kSteps, keys += kSteps * kRunKeys) {
    if (upcoming) prefetch_words(upcoming + k * kRunKeys, kSteps * kRunKeys);
    BS_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Floats of_keys[kRunVectors];
      BS_UNROLL
      for (int v = 0; v < kRunVectors; ++v)
        of_keys[v] = in_register(load(keys + step * kRunKeys + v * kLanes));
      BS_UNROLL
      for (int r = 0; r < kQueries; ++r) {
        const Floats query = bit_cast<Floats>(Words{} + read<uint32_t>(rows[r] + k + step));
        BS_UNROLL
        for (int v = 0; v < kRunVectors; ++v) {
          Floats& sum = sums[r][step * kRunVectors + v];
          sum = Step::add(sum, of_keys[v], query);
        }
      }
    }
  }
  BS_UNROLL
  for (int r = 0; r < kQueries; ++r) {
    BS_UNROLL
    for (int v = kKeptVectors - 1; v >= 0; --v) {
      v >= kRunVectors ? void(sums[r][v - kRunVectors] += sums[r][v])
                       : store(dots + r * kRunKeys + v * kLanes, sums[r][v]);
    }
  }
}

BS_INLINE void apply_options(const KeptRun& run, const uint8_t* lanes, int count, float* dots) {
  const RunInPanel& place = run.place;
  const ScorePanel& panel = *place.panel;
  const ScoreRule rule = panel.rule;
  int32_t tokens[kRunKeys] = {};
  for (int j = 0; j < place.keys; ++j) tokens[j] = key_token(panel, place.first_key + j);
  for (int n = 0; n < count; ++n, dots += kRunKeys) {
    const int lane = lanes[n];
    const uint32_t visible = run.visible ? run.visible[lane] : first_bits(place.keys);
    float biases[kRunKeys] = {};
    for (uint32_t left = place.biases ? visible : 0; left != 0; left &= left - 1) {
      const int j = __builtin_ctz(left);
      biases[j] = place.biases[(place.first_row + j) * panel.width + lane];
    }
    for (int j = 0; j < kRunKeys; j += kLanes) {
      Floats score = load(dots + j);
      if (rule.is_plain()) {
        score *= rule.plain_factor();
      } else {
        // The rule takes one key position, and goes only by the distance.
        const Integers distances =
            (panel.positions[lane] & kTokenBits) - read<Integers>(tokens + j);
        score = with_bias(rule.score<VectorMath>(score, distances, 0).in_bits, load(biases + j));
      }
      store(dots + j, where_bits(visible >> j, score, -kInfinity, Lanes{}));
    }
  }
}

// A query's top is one of its scores, and no other is higher by more than this. So it seldom has to
// be raised, which takes a maximum across the lanes.
constexpr float kHeadroomBits = 8;

BS_INLINE void raise_tops(const KeptRun& run, const uint8_t* lanes, int count, const float* scores,
                          const KeptTotals& totals) {
  for (int n = 0; n < count; ++n, scores += kRunKeys) {
    const int lane = lanes[n];
    Floats top = splat(kLowest);
    for (int j = 0; j < kRunKeys; j += kLanes) top = max(load(scores + j), top);
    if (bits_of(top - totals.top[lane] > kHeadroomBits) == 0) continue;
    top = largest_lane(top);
    const Floats shrink = exp2(totals.top[lane] - top);
    totals.top[lane] = top[0];
    float *weights = totals.weights + lane * kLanes,
          *values = totals.values.data + lane * totals.values.stride;
    store(weights, load(weights) * shrink);
    for (int64_t c = 0; c < run.value_columns; c += kLanes)
      store(values + c, load(values + c) * shrink);
  }
}

// Turns dot products into weights, in the type that the product with the values takes.
template <class Weight>
BS_INLINE void weigh_kept(const KeptRun& run, const uint8_t* lanes, int count, float* dots,
                          const KeptTotals totals, Weight* weights) {
  const ScoreRule& rule = run.place.panel->rule;
  const bool is_plain = rule.is_plain() && !run.visible && run.place.keys == kRunKeys;
  if (!is_plain) apply_options(run, lanes, count, dots);
  const float factor = is_plain ? rule.plain_factor() : 1;
  Floats excess{};
  for (int n = 0; n < count; ++n) {
    BS_UNROLL
    for (int j = n * kRunKeys; j < (n + 1) * kRunKeys; j += kLanes) {
      const Floats score = load(dots + j) * factor;
      store(dots + j, score);
      excess = max(score - totals.top[lanes[n]], excess);  // passes over NaN, which spoils the sum
    }
  }
  if (bits_of(excess > kHeadroomBits) != 0) raise_tops(run, lanes, count, dots, totals);
  for (int n = 0; n < count; ++n) {
    float* sum = totals.weights + lanes[n] * kLanes;
    Floats total = load(sum);
    BS_UNROLL
    for (int j = 0; j < kRunKeys; j += kLanes) {
      const Floats weight = exp2(load(dots + n * kRunKeys + j) - totals.top[lanes[n]]);
      total += weight;
      store(weights + n * kRunKeys + j, weight);
    }
    store(sum, total);
  }
}

// `weights` has kDepth words for each query.
template <class Step, int kQueries, int kDepth>
BS_INLINE void add_values_of_group(const KeptRun& run, const uint8_t* lanes, const float* upcoming,
                                   const float* weights, Tile sums) {
  const Tile values = run.values;
  in_halving_pieces<kKeptVectors>(0, run.value_columns / kLanes, [&](int64_t first, auto vectors) {
    constexpr int kVectors = decltype(vectors)::value;
    const int64_t column = first * kLanes;
    RegisterTile<kQueries, kVectors> tile;
    int64_t ahead = column;
    tile.template add_product<Step>(weights, kDepth, 1, values.data + column, values.stride, kDepth,
                                    [&] {
                                      if (upcoming)
                                        prefetch_words(upcoming + ahead, kVectors * kLanes);
                                      ahead += values.stride;
                                    });
    tile.for_each([&](int r, int at, Floats sum) {
      float* total = sums.data + lanes[r] * sums.stride + column + at;
      store(total, load(total) + sum);
    });
  });
}

template <class Step, class Weight>
void add_kept_run(const KeptRun& given, const KeptTotals& totals) {
  constexpr int kDepth = kRunKeys * sizeof(Weight) / sizeof(float);
  const KeptRun run = given;  // a copy, which no store can alias
  uint8_t lanes[kGroupPositions];
  int count = 0;
  for (uint64_t left = run.lanes; left != 0; left &= left - 1)
    lanes[count++] = __builtin_ctzll(left);
  alignas(kCacheLine) float dots[kGroupPositions * kRunKeys], weights[kGroupPositions * kDepth];
  in_groups(0, count, [&](int first, auto queries) {
    dots_of_group<Step, decltype(queries)::value>(
        run, lanes + first, first == 0 ? run.upcoming_keys : nullptr, dots + first * kRunKeys);
  });
  weigh_kept(run, lanes, count, dots, totals, reinterpret_cast<Weight*>(weights));
  in_groups(0, count, [&, sums = totals.values](int first, auto queries) {
    add_values_of_group<Step, decltype(queries)::value, kDepth>(
        run, lanes + first, first == 0 ? run.upcoming_values : nullptr, weights + first * kDepth,
        sums);
  });
}

}  // namespace
}  // namespace blocksparse::cpu
