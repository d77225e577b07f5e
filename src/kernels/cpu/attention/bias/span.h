// The learned biases of the scores that decoding finds for a span of keys.
#pragma once

#include "kernels/cpu/attention/decode/key_walk.h"
#include "kernels/cpu/micro/microkernels.h"
#include "kernels/cpu/runtime/executor.h"

namespace blocksparse::cpu {

class SpanBiases {
 public:
  SpanBiases(const Attention& op, const Microkernels& kernels, int64_t most_queries,
             Executor& executor);

  // As SpanScores has them. The queries are those of `sequence` and of the heads that follow it.
  const float* look_up(const Sequence& sequence, const KeySpan& span, const DecodingQuery* queries,
                       int count) {
    if (rows_) fill(sequence, span, queries, count);
    return rows_;
  }

 private:
  void fill(const Sequence& sequence, const KeySpan& span, const DecodingQuery* queries, int count);
  void load_dense(const Sequence& sequence, const KeySpan& span, const DecodingQuery& query,
                  uint64_t breaks, float* row) const;
  void add_relative(int64_t head, const KeySpan& span, int position, float* row) const;

  const Biases& biases_;
  const Microkernels& kernels_;
  float* rows_ = nullptr;
};

}  // namespace blocksparse::cpu
