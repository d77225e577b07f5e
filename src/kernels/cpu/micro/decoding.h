// The products and the softmax of decoding. Too few queries would fill the lanes, so the products
// put a head's columns there, and the softmax puts keys.
#pragma once

#include "kernels/cpu/attention/decode/microkernels.h"
#include "kernels/cpu/micro/weights.h"

namespace blocksparse::cpu {
namespace {

// 2 * kLanes adjacent columns. For bfloat16 these are the even and the odd ones, which take one
// instruction each.
struct Unpacked {
  Floats first, second;
};
constexpr int kUnpackedColumns = 2 * kLanes;

template <class T>
BS_INLINE Unpacked unpack(const T* from) {
  return {load(from), load(from + kLanes)};
}
BS_INLINE Unpacked unpack(const BFloat16* from) {
  const Words pairs = read<Words>(from);
  return {bit_cast<Floats>(pairs << 16), bit_cast<Floats>(pairs & 0xffff0000)};
}

// Within each stretch of kStretch lanes: the even (kOdd = 0) or odd runs of kRun lanes of `a`, and
// then those of `b`.
template <int kOdd, int kRun, int kStretch, int... kLane>
BS_INLINE Floats unzip(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  constexpr int kHalf = kStretch / 2;
  return shuffle<(kLane % kStretch / kHalf * kLanes + kLane / kStretch * kStretch +
                  (kLane % kHalf / kRun * 2 + kOdd) * kRun + kLane % kRun)...>(a, b);
}

template <bool kToNatural>
void reorder_columns(DType dtype, float* data, int64_t size) {
  if (dtype != DType::kBFloat16) return;
  for (float* at = data; at < data + size; at += kUnpackedColumns) {
    const Floats a = load(at), b = load(at + kLanes);
    store(at, kToNatural ? zip<0>(a, b, Lanes{}) : unzip<0, 1, kLanes>(a, b, Lanes{}));
    store(at + kLanes, kToNatural ? zip<1>(a, b, Lanes{}) : unzip<1, 1, kLanes>(a, b, Lanes{}));
  }
}

// Lane i is the sum of the lanes of x[i], for kCount = kLanes. It first adds within 128 bits, where
// shuffles are cheap.
template <int kCount = kLanes>
BS_INLINE Floats lane_totals(const Floats* x) {
  if constexpr (kCount == 1) {
    return *x;
  } else {
    constexpr int kRun = kCount <= 4 ? 1 : 4, kStretch = kCount <= 4 ? 4 : kLanes;
    const Floats a = lane_totals<kCount / 2>(x), b = lane_totals<kCount / 2>(x + kCount / 2);
    return unzip<0, kRun, kStretch>(a, b, Lanes{}) + unzip<1, kRun, kStretch>(a, b, Lanes{});
  }
}

// Covers `first` to `end` with visit(start, width), by constant widths that halve from kWidth.
template <int kWidth, class Visit>
BS_INLINE void in_halving_pieces(int64_t first, int64_t end, Visit visit) {
  for (; first + kWidth <= end; first += kWidth)
    visit(first, std::integral_constant<int, kWidth>{});
  if constexpr (kWidth > 1) in_halving_pieces<kWidth / 2>(first, end, visit);
}

constexpr int kTileQueries = 4, kTileSums = kRegisters / 2;

template <class T>
BS_INLINE const T* row_in(RowList list, int64_t n) {
  return reinterpret_cast<const T*>(list.starts[n] + list.shift);
}

template <int kQueries, class T>
void dots_of_tile(const CacheStep& step, const float* queries, float* dots) {
  constexpr int kKeys = kTileSums / kQueries < 4 ? kTileSums / kQueries : 4;
  const int64_t columns = step.columns;
  Floats by_lane[kQueries][kStepKeys];
  for (int key = 0; key < kStepKeys; key += kKeys) {
    const T* rows[kKeys];
    const char* upcoming[kKeys];
    BS_UNROLL
    for (int n = 0; n < kKeys; ++n) {
      rows[n] = row_in<T>(step.rows, key + n);
      upcoming[n] =
          step.upcoming[(key + n) % kStreams] + (key + n) / kStreams * columns * sizeof(T);
    }
    Floats sums[kQueries][kKeys] = {};
    for (int64_t c = 0; c < columns; c += kUnpackedColumns) {
      Unpacked keys[kKeys];
      BS_UNROLL
      for (int n = 0; n < kKeys; ++n) {
        keys[n] = unpack(rows[n] + c);
        BS_UNROLL
        for (size_t at = 0; at < kUnpackedColumns * sizeof(T); at += kCacheLine) {
          prefetch(upcoming[n], c * sizeof(T) + at);
        }
      }
      BS_UNROLL
      for (const int half : {0, 1}) {
        BS_UNROLL
        for (int r = 0; r < kQueries; ++r) {
          const Floats query = in_register(load(queries + r * columns + c + half * kLanes));
          BS_UNROLL
          for (int n = 0; n < kKeys; ++n)
            sums[r][n] += query * (half ? keys[n].second : keys[n].first);
        }
      }
    }
    BS_UNROLL
    for (int r = 0; r < kQueries; ++r) {
      BS_UNROLL
      for (int n = 0; n < kKeys; ++n) by_lane[r][key + n] = sums[r][n];
    }
  }
  for (int r = 0; r < kQueries; ++r) {
    for (int key = 0; key < kStepKeys; key += kLanes) {
      store(dots + r * kSpanKeys + key, lane_totals(by_lane[r] + key));
    }
  }
}

// From `column` on, kPieces * kUnpackedColumns at a time, and then what is left by halves. A step
// is summed apart, so that a long row loses fewer bits.
template <int kQueries, class T, int kPieces = kTileSums / kQueries / 2>
void add_values_of_tile(const CacheStep& step, const float* weights, float* totals,
                        int64_t column = 0) {
  constexpr int kWidth = kPieces * kUnpackedColumns, kBytes = kWidth * sizeof(T);
  const RowList rows = step.rows;
  const int64_t count = step.count, columns = step.columns;
  const char* upcoming[kStepKeys];
  BS_UNROLL
  for (int n = 0; n < kStepKeys; ++n) {
    upcoming[n] = step.upcoming[n % kStreams] + n / kStreams * kBytes;
  }
  for (; column + kWidth <= columns; column += kWidth) {
    Unpacked sums[kQueries][kPieces] = {};
    const RowList pieces{rows.starts, rows.shift + column * int{sizeof(T)}};
    for (int64_t n = 0; n < count; ++n) {
      BS_UNROLL
      for (int at = 0; at < kBytes; at += kCacheLine) {
        prefetch(upcoming[n], kStreamRows * column * sizeof(T) + at);
      }
      BS_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        const Unpacked value = unpack(row_in<T>(pieces, n) + piece * kUnpackedColumns);
        BS_UNROLL
        for (int r = 0; r < kQueries; ++r) {
          sums[r][piece].first += value.first * weights[r * kSpanKeys + n];
          sums[r][piece].second += value.second * weights[r * kSpanKeys + n];
        }
      }
    }
    BS_UNROLL
    for (int r = 0; r < kQueries; ++r) {
      BS_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        float* at = totals + r * columns + column + piece * kUnpackedColumns;
        store(at, load(at) + sums[r][piece].first);
        store(at + kLanes, load(at + kLanes) + sums[r][piece].second);
      }
    }
  }
  if constexpr (kPieces > 1) {
    if (column < columns)
      add_values_of_tile<kQueries, T, kPieces / 2>(step, weights, totals, column);
  }
}

// Calls visit(first query, constant number of queries, an element of the step's type).
template <class Visit>
BS_INLINE void for_each_query_tile(const CacheStep& step, int count, Visit visit) {
  with_type({nullptr, step.dtype}, [&](auto* type) {
    in_halving_pieces<kTileQueries>(0, count, [&](int64_t first, auto queries) {
      visit(first, queries, std::remove_pointer_t<decltype(type)>{});
    });
  });
}

void step_dots(const CacheStep& keys, const float* queries, int count, float* dots) {
  for_each_query_tile(keys, count, [&](int64_t first, auto tile, auto element) {
    dots_of_tile<decltype(tile)::value, decltype(element)>(keys, queries + first * keys.columns,
                                                           dots + first * kSpanKeys);
  });
}

void add_step_values(const CacheStep& values, const float* weights, int count, float* sums) {
  for_each_query_tile(values, count, [&](int64_t first, auto tile, auto element) {
    add_values_of_tile<decltype(tile)::value, decltype(element)>(
        values, weights + first * kSpanKeys, sums + first * values.columns);
  });
}

// Turns a query's dot products into scores, and returns the largest in each lane.
BS_INLINE Floats score_span(const SpanScores& span, int number) {
  const DecodingQuery& query = span.queries[number];
  float* dots = span.dots + number * kSpanKeys;
  const uint64_t visible = span.visible[query.viewer];
  const ScoreRule rule = query.rule;
  Floats top = splat(-kInfinity);
  for (int key = 0; key < span.key_count; key += kLanes) {
    Floats score = load(dots + key);
    if (rule.is_plain()) {
      score *= rule.plain_factor();
    } else {
      // The rule takes one key position, and goes only by the distance.
      const Integers distances = query.position - read<Integers>(span.key_positions + key);
      score = rule.score<VectorMath>(score, distances, 0).in_bits;
      if (span.biases) score = with_bias(score, load(span.biases + number * kSpanKeys + key));
    }
    if (~visible) score = where_bits(visible >> key, score, -kInfinity, Lanes{});
    store(dots + key, score);
    top = max(score, top);  // ignores NaN, which then spoils the sum
  }
  return top;
}

BS_INLINE void drop_weights(const SpanScores& span, const DecodingQuery& query, float* weights) {
  const Dropout dropout = query.dropout;
  for (int key = 0; key < span.key_count; key += kLanes) {
    const Words hashes = dropout.of_key(read<Words>(span.key_positions + key)) +
                         dropout.of_query<uint32_t>(query.position);
    const Floats kept = dropout.keeps(hashes) ? splat(dropout.kept_factor) : Floats{};
    store(weights + key, load(weights + key) * kept);
  }
}

BS_INLINE void raise_top(Totals totals, float top) {
  const Floats shrink = exp2(splat(*totals.top - top));
  *totals.top = top;
  *totals.weight *= shrink[0];
  for (int64_t c = 0; c < totals.columns; c += kLanes) {
    store(totals.values + c, load(totals.values + c) * shrink);
  }
}

void weigh_span(const SpanScores& scores, Totals totals) {
  const SpanScores span = scores;  // a copy, which no store can alias
  for (int r = 0; r < span.query_count; ++r) {
    const Floats tops = score_span(span, r);
    const float top = largest_lane(tops)[0];
    if (top > totals.top[r]) raise_top(totals.from(r), top);
  }
  for (int r = 0; r < span.query_count; ++r) {
    float* row = span.dots + r * kSpanKeys;
    const float shift = totals.top[r] == -kInfinity ? 0 : totals.top[r];  // none was visible yet
    Floats sum{};
    for (int key = 0; key < span.key_count; key += kLanes) {
      const Floats weight = exp2(load(row + key) - shift);
      sum += weight;
      store(row + key, weight);
    }
    totals.weight[r] += sum_of_lanes(sum)[0];
    if (span.queries[r].dropout.is_on()) drop_weights(span, span.queries[r], row);
  }
}

void score_whole_span(const SpanScores& scores, float* tops) {
  SpanScores span = scores;
  span.key_count = kSpanKeys;  // the keys that it lacks are hidden
  for (int r = 0; r < span.query_count; ++r, tops += kLanes)
    store(tops, max(score_span(span, r), load(tops)));
}

template <class T>
BS_INLINE T* in_span(T* first, const AcrossSpans& row, int64_t span) {
  return reinterpret_cast<T*>(reinterpret_cast<char*>(first) + span * row.stride);
}

WeightSum exponentiate(AcrossSpans row, const float* tops) {
  const float top = largest_lane(load(tops))[0], shift = top == -kInfinity ? 0 : top;
  Floats total{};
  for (int64_t span = 0; span < row.spans; ++span) {
    float* scores = in_span(row.scores, row, span);
    Floats sum{};
    BS_UNROLL
    for (int key = 0; key < kSpanKeys; key += kLanes) {
      const Floats weight = exp2(load(scores + key) - shift);
      sum += weight;
      store(scores + key, weight);
    }
    total += sum;
  }
  return {top, sum_of_lanes(total)[0]};
}

float drop_light_keys(AcrossSpans row, float least, int64_t& count) {
  Floats total{};
  int64_t kept_keys = 0;
  for (int64_t span = 0; span < row.spans; ++span) {
    float* weights = in_span(row.scores, row, span);
    Floats sum{};
    uint64_t dropped = 0;
    BS_UNROLL
    for (int key = 0; key < kSpanKeys; key += kLanes) {
      const Floats weight = load(weights + key), left = weight <= least ? Floats{} : weight;
      dropped |= uint64_t{bits_of(weight <= least)} << key;  // never a NaN
      sum += left;
      store(weights + key, left);
    }
    total += sum;
    *in_span(row.kept, row, span) |= ~dropped;
    kept_keys += __builtin_popcountll(~dropped);
  }
  count += kept_keys;
  return sum_of_lanes(total)[0];
}

constexpr DecodingKernels kDecoding{
    kUnpackedColumns, reorder_columns<false>, reorder_columns<true>, step_dots,      weigh_span,
    add_step_values,  score_whole_span,       exponentiate,          drop_light_keys};

}  // namespace
}  // namespace blocksparse::cpu
