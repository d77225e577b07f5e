// Terms take far more memory than the tensors, so a call is done in chunks that reuse it.
#pragma once

#include "kernels/common/attention/sequence.h"
#include "kernels/cuda/launch.h"

namespace blocksparse::cuda::per_query {

// Some key heads with all their queries, or adjacent queries of one key head.
//
// A *row* is one head of one query. They are numbered by key head, then query, then head. A
// *chooser* is a run of rows that have the same ids: all heads of a query, or a single one.
struct Chunk {
  int first_head, heads;  // key heads, counted through all samples
  int first_query, queries;
  Divisor key_heads;  // of a sample
  Divisor group;      // heads to a key head
  Divisor sharers;    // rows to a chooser
  Divisor count;      // ids to a chooser

  // Of each key head.
  BS_INLINE uint32_t rows() const { return queries * group.value(); }
  BS_INLINE uint32_t choosers() const { return sharers.quotient(rows()); }

  int64_t all_rows() const { return int64_t{heads} * rows(); }
  int64_t all_terms() const { return all_rows() * count.value(); }

  // For a row that is counted within its key head.
  BS_INLINE int query_of(uint32_t row) const { return first_query + group.quotient(row); }
  BS_INLINE int head_step_of(uint32_t row) const { return group.remainder(row); }

  // The first of the heads that share one of the chunk's key heads.
  BS_INLINE Sequence sequence(const Attention& op, int head) const {
    return {op, key_heads.quotient(first_head + head),
            key_heads.remainder(first_head + head) * group.value(), /*may_be_paged=*/false};
  }
};

// The workspace that a chunk takes, in bytes.
struct Appetite {
  int64_t per_query, per_key_head;
};

inline int sharers_of(const Attention& op) {
  return op.selection.sharers % op.heads_per_key_head == 0 ? op.heads_per_key_head : 1;
}

// The first chunk, than which no other is larger.
inline Chunk first_chunk(const Attention& op, Appetite bytes) {
  constexpr int64_t kBytesPerMultiprocessor = 2 << 20;  // thousands of terms, to keep it busy
  const int64_t room = kBytesPerMultiprocessor * multiprocessors(), length = op.q.axis.length;
  const auto even_part = [](int64_t whole, int64_t most) -> int {
    return ceil_div(whole, ceil_div(whole, std::max<int64_t>(most, 1)));
  };
  const int64_t per_head = length * bytes.per_query + bytes.per_key_head;
  return {0,
          even_part(op.batch * op.k.heads, room / per_head),
          0,
          even_part(length, room / bytes.per_query),
          Divisor(op.k.heads),
          Divisor(op.heads_per_key_head),
          Divisor(sharers_of(op)),
          Divisor(op.selection.count)};
}

template <class Visit>
void for_each_chunk(const Attention& op, const Chunk& first, Visit visit) {
  const int heads = op.batch * op.k.heads, length = op.q.axis.length;
  Chunk chunk = first;
  for (chunk.first_head = 0; chunk.first_head < heads; chunk.first_head += first.heads) {
    chunk.heads = std::min(first.heads, heads - chunk.first_head);
    for (chunk.first_query = 0; chunk.first_query < length; chunk.first_query += first.queries) {
      chunk.queries = std::min(first.queries, length - chunk.first_query);
      visit(chunk);
    }
  }
}

}  // namespace blocksparse::cuda::per_query
