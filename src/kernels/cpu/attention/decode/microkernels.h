// The part of microkernels.h that serves decoding, where keys and values are read in place.
#pragma once

#include "kernels/common/attention/dropout.h"
#include "kernels/common/attention/scores.h"

namespace blocksparse::cpu {

constexpr int kStepKeys = 16;  // of one product
constexpr int kSpanKeys = 64;  // of one update of the softmax, and the stride of its scores

// Rows of k or v, anywhere in memory: row n starts `shift` bytes after starts[n].
struct RowList {
  const char* const* starts;
  int64_t shift;
};

// Memory arrives fastest as a few ascending streams in different pages, whatever order the products
// need. On Zen 3 that gives up to 1.5 times the rate of prefetching in their order.
constexpr int kStreams = 4, kStreamRows = kStepKeys / kStreams;

// Up to kStepKeys rows of one head. `dots` reads that many, whatever the count.
struct CacheStep {
  RowList rows;
  // Prefetched meanwhile: the bytes of kStreamRows rows from each on, which need not exist.
  const char* upcoming[kStreams];
  DType dtype;
  int count;
  int64_t columns;  // a multiple of DecodingKernels::columns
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

// Under `tolerance`, the weights of a span once the whole row has been scored.
struct ScoredSpan {
  float* weights;      // [key_heads, sharing, kSpanKeys]
  const float* tops;   // for each query, that to which they are relative
  const float* least;  // for each query; relative to its totals' top
  int key_count, key_heads, sharing;
  uint64_t* kept;  // gets a bit for each key that some query of a key head keeps
};
struct KeptKeys {
  int rows, scores;  // counted for each key head, and for each query
};

// Queries and sums are float32 [count, step.columns], with their columns in the order in which the
// cache's type is fastest to unpack.
struct DecodingKernels {
  int columns;  // that are read at once

  void (*to_unpacked_order)(DType dtype, float* data, int64_t size);
  void (*to_natural_order)(DType dtype, float* data, int64_t size);
  // Writes kStepKeys dot products for each query.
  void (*dots)(const CacheStep& keys, const float* queries, int count, float* dots);
  // Turns dot products into weights, after dropout, and brings the totals to the new top.
  void (*weigh)(const SpanScores& scores, Totals totals);
  // sums += weights values.
  void (*add_values)(const CacheStep& values, const float* weights, int count, float* sums);
  // Brings the weights to the totals' top, makes those up to `least` 0, and adds up the others.
  KeptKeys (*drop)(const ScoredSpan& span, Totals totals);
};

}  // namespace blocksparse::cpu
