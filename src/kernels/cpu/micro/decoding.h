// The softmax of decoding, with keys in the lanes, and the table of its microkernels.
#pragma once

#include "kernels/cpu/micro/span_products.h"
#include "kernels/cpu/micro/step_products.h"
#include "kernels/cpu/micro/weights.h"

namespace blocksparse::cpu {
namespace {

// Turns a query's dot products into scores, and returns the largest in each lane.
BS_INLINE Floats score_span(const SpanScores& span, int number) {
  const DecodingQuery& query = span.queries[number];
  float* dots = span.dots + number * kSpanKeys;
  const uint64_t visible = span.visible[query.viewer];
  const ScoreRule rule = query.rule;
  Floats top = splat(-kInfinity);
  if (rule.is_plain() && ~visible == 0) {
    BS_UNROLL
    for (int key = 0; key < kSpanKeys; key += kLanes) {
      const Floats score = load(dots + key) * rule.plain_factor();
      store(dots + key, score);
      top = max(score, top);
    }
    return top;
  }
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

// Turns scores into weights, and returns their sums in each lane.
BS_INLINE Floats exponentiate_span(float* scores, int count, float shift) {
  Floats sum{};
  const auto add = [&](int key) {
    const Floats weight = exp2(load(scores + key) - shift);
    sum += weight;
    store(scores + key, weight);
  };
  if (count == kSpanKeys) {
    BS_UNROLL
    for (int key = 0; key < kSpanKeys; key += kLanes) add(key);
  } else {
    for (int key = 0; key < count; key += kLanes) add(key);
  }
  return sum;
}

// For up to kLanes queries from `first` on, whose tops and sums then have a lane each.
BS_INLINE void weigh_queries(const SpanScores& span, int first, int count, Totals totals) {
  Floats of_query[kLanes];
  BS_UNROLL
  for (int r = 0; r < kLanes; ++r) of_query[r] = in_register(Floats{});
  for (int r = 0; r < count; ++r) of_query[r] = score_span(span, first + r);
  const Floats old_top = load(totals.top);
  const Floats top =
      max(across_each(of_query, [](Floats a, Floats b) { return max(a, b); }), old_top);
  const Floats shift = top == -kInfinity ? Floats{} : top;  // nothing has been visible yet
  const Floats shrink = exp2(old_top - shift);
  for (int r = 0; r < count; ++r) {
    float* row = span.dots + (first + r) * kSpanKeys;
    of_query[r] = exponentiate_span(row, span.key_count, shift[r]);
    if (span.queries[first + r].dropout.is_on()) drop_weights(span, span.queries[first + r], row);
  }
  store(totals.top, top);
  store(totals.weight, load(totals.weight) * shrink + lane_totals(of_query));
  for (uint32_t raised = bits_of(top > old_top) & ((1u << count) - 1); raised;
       raised &= raised - 1) {
    const int r = __builtin_ctz(raised);
    float* values = totals.from(r).values;
    const float factor = shrink[r];
    for (int64_t c = 0; c < totals.columns; c += kLanes)
      store(values + c, load(values + c) * factor);
  }
}

void weigh_span(const SpanScores& scores, Totals totals) {
  const SpanScores span = scores;  // a copy, which no store can alias
  for (int first = 0; first < span.query_count; first += kLanes) {
    const int left = span.query_count - first;
    weigh_queries(span, first, left < kLanes ? left : kLanes, totals.from(first));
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
    total += exponentiate_span(in_span(row.scores, row, span), kSpanKeys, shift);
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
    kUnpackedColumns, reorder_columns<false>, reorder_columns<true>, step_dots,
    weigh_span,       add_step_values,        kFloatSpans,           kFloatSpans,
    score_whole_span, exponentiate,           drop_light_keys};

}  // namespace
}  // namespace blocksparse::cpu
