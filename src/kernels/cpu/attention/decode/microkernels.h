// The part of microkernels.h that serves decoding, where keys and values are read in place.
#pragma once

#include "kernels/common/attention/dropout.h"
#include "kernels/common/attention/scores.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {

constexpr int kStepKeys = 16;  // of one product
constexpr int kSpanKeys = 64;  // of one update of the softmax, and the stride of its scores

// Rows of k or v, anywhere in memory: row n starts `shift` bytes after starts[n].
struct RowList {
  const char* const* starts;
  int64_t shift;
};

// Up to kStepKeys rows of one head. `dots` reads that many, whatever the count.
struct CacheStep {
  RowList rows;
  const char* const* upcoming;  // kStepKeys rows of the same length, to prefetch meanwhile
  DType dtype;
  int count;
  int64_t columns;  // a multiple of DecodingKernels::columns
};

// Up to kSpanKeys rows of one head. `dots` reads that many, whatever the count.
struct CacheSpan {
  RowList rows;
  DType dtype;
  int count;
  int64_t size, columns;  // the latter is filled up with zeros to a multiple of DecodingKernels'
  float* room;            // for kSpanKeys * max(the keys' columns, kSpanKeys) floats
  const char* const* upcoming;  // kSpanKeys rows, as in a CacheStep
};

// The products for many queries, which copy a span into the L1 cache first. The dot products are
// added up in the order of the tiles, whose backward kernel relies on the lse of a chunk.
struct SpanProducts {
  int packing;        // as in Arithmetic, whose `load_along` makes the queries
  int least_queries;  // of a key head, from which on the copy pays
  void (*dots)(const CacheSpan& keys, const float* queries, int count, float* dots);
  // `paired` is room for half as many floats as the weights are.
  void (*add_values)(const CacheSpan& values, const float* weights, float* paired, int count,
                     float* sums);
};

// One query of one head.
struct DecodingQuery {
  ScoreRule rule;
  Dropout dropout;
  int position;
  int viewer;  // its word of SpanScores::visible
};

// The dot products of some queries with up to kSpanKeys keys, which lie along the lanes.
struct SpanScores {
  float* dots;          // [query_count, kSpanKeys]
  const float* biases;  // null, or of that shape, with anything for a hidden key
  const DecodingQuery* queries;
  int query_count, key_count;
  const int32_t* key_positions;  // [kSpanKeys]
  const uint64_t* visible;       // a bit for each key
};

// For each query: its largest score so far, and relative to that the sum of its weights and the
// weighted sum of its values.
struct Totals {
  float *top, *weight, *values;
  int64_t columns;  // of `values`

  BS_INLINE Totals from(int64_t query) const {
    return {top + query, weight + query, values + query * columns, columns};
  }
};

// Under `tolerance`, what one query has for the spans of a part: kSpanKeys floats, or a word with a
// bit for each key. Each span's lie `stride` bytes after the last one's.
struct AcrossSpans {
  float* scores;
  uint64_t* kept;
  int64_t spans, stride;
};
struct WeightSum {
  float top, sum;
};

// Queries and sums are float32 [count, step.columns], with their columns in the order in which the
// cache's type is fastest to unpack.
struct DecodingKernels {
  int columns;  // that are read at once

  void (*to_unpacked_order)(DType dtype, float* data, int64_t size);
  void (*to_natural_order)(DType dtype, float* data, int64_t size);
  // Writes kStepKeys dot products for each query.
  void (*dots)(const CacheStep& keys, const float* queries, int count, float* dots);
  // Turns dot products into weights, after dropout, and brings the totals to the new top. Their
  // `top` and `weight` have room for whole vectors.
  void (*weigh)(const SpanScores& scores, Totals totals);
  // sums += weights values.
  void (*add_values)(const CacheStep& values, const float* weights, int count, float* sums);

  SpanProducts floats, bfloat16;  // the same, where there is no instruction for the latter

  // `tolerance` takes three steps in place of `weigh`. The first turns dot products into scores,
  // and raises a vector of `tops` for each query.
  void (*score)(const SpanScores& scores, float* tops);
  // Turns them into weights, relative to the largest of one query's `tops`.
  WeightSum (*exponentiate)(AcrossSpans row, const float* tops);
  // Makes the weights up to `least` 0, and sets the bits of the others. Returns their sum, and adds
  // their number to `count`.
  float (*drop)(AcrossSpans row, float least, int64_t& count);
};

}  // namespace blocksparse::cpu
