#include "kernels/cpu/attention/bias/span.h"

#include <algorithm>

namespace blocksparse::cpu {
namespace {

// A bit for each key that does not lie right after the one before it.
uint64_t breaks_of(const KeySpan& span) {
  if (span.positions[span.count - 1] - span.positions[0] == span.count - 1) return 0;
  uint64_t breaks = 0;
  for (int key = 1; key < span.count; ++key)
    breaks |= uint64_t{span.positions[key] != span.positions[key - 1] + 1} << key;
  return breaks;
}

}  // namespace

SpanBiases::SpanBiases(const Attention& op, const Microkernels& kernels, int64_t most_queries,
                       Executor& executor)
    : biases_(op.scores.biases), kernels_(kernels) {
  // Loads write whole vectors, which may run into the next row.
  if (biases_.are_given()) rows_ = executor.scratch<float>((most_queries + 1) * kSpanKeys);
}

void SpanBiases::fill(const Sequence& sequence, const KeySpan& span, const DecodingQuery* queries,
                      int count) {
  const uint64_t breaks = biases_.dense.is_given() ? breaks_of(span) : 0;
  std::fill_n(rows_, count * kSpanKeys, 0.f);
  Sequence own = sequence;
  for (int n = 0; n < count; ++own.head) {
    for (const int end = n + sequence.queries.count; n < end; ++n) {
      float* row = rows_ + n * kSpanKeys;
      if (biases_.dense.is_given()) load_dense(own, span, queries[n], breaks, row);
      if (biases_.relative.values) add_relative(own.head, span, queries[n].position, row);
    }
  }
}

// Reads it for the visible keys alone, a stretch of adjacent ones at a time.
void SpanBiases::load_dense(const Sequence& sequence, const KeySpan& span,
                            const DecodingQuery& query, uint64_t breaks, float* row) const {
  const DenseBias& bias = biases_.dense;
  const int own_row = sequence.queries.row_of(query.position - sequence.q_shift);
  const Elements of_query = bias.elements + bias.row_index(sequence.sample, sequence.head, own_row);
  for (uint64_t left = span.visible[query.viewer]; left != 0;) {
    const int first = __builtin_ctzll(left);
    const uint64_t ends = (~left | breaks) & ~first_bits(first + 1);
    const int end = ends ? __builtin_ctzll(ends) : kSpanKeys;
    const Elements from = of_query + sequence.keys.row_of(span.positions[first] - sequence.k_shift);
    kernels_.floats.load_along({from, 0, 1, end - first}, {row + first, 0});
    left &= ~first_bits(end);
  }
}

void SpanBiases::add_relative(int64_t head, const KeySpan& span, int position, float* row) const {
  const RelativeBias relative = biases_.relative;
  const float* entries = relative.of_head(head);
  const int first = relative.index(position, span.positions[0]);
  if (first == relative.index(position, span.positions[span.count - 1])) {
    // Far keys all have one entry. With a constant count, the compiler uses vectors.
    const float entry = entries[first];
    for (int key = 0; key < kSpanKeys; ++key) row[key] = with_entry(row[key], entry);
    return;
  }
  for (int key = 0; key < span.count; ++key)
    row[key] = with_entry(row[key], entries[relative.index(position, span.positions[key])]);
}

}  // namespace blocksparse::cpu
