// Cuts the queries into chunks, and lists for each key block those of a chunk that chose it.
#pragma once

#include <vector>

#include "kernels/common/attention/sequence.h"
#include "kernels/cpu/micro/microkernels.h"
#include "kernels/cpu/runtime/executor.h"

namespace blocksparse::cpu {

// Adjacent queries of adjacent heads that share a key head. Its members are numbered by query, and
// then by head.
struct Chunk {
  Sequence sequence;  // of the first head
  int heads;
  Extent queries;

  int members() const { return queries.count * heads; }
  int row_of(uint32_t member) const {
    return queries.first + (heads == 1 ? member : member / heads);
  }

  // Where a member's row of the mask or the dense bias has the first of some keys.
  Elements cells(const DenseBias& dense, uint32_t member, const Extent& keys) const {
    const int64_t head = sequence.head + (heads == 1 ? 0 : member % heads);
    return dense.row(sequence.sample, head, queries.row_of(row_of(member))) +
           keys.row_of(keys.first);
  }

  // One head's rows of a tensor.
  Patch patch(const Dense& dense, int head) const {
    const Rows rows = sequence.sharer(head).query_rows(dense);
    return {rows.at(queries.first), rows.stride(), queries.count, rows.size};
  }

  // Calls visit(query, member, index into the lse) for one head.
  template <class Visit>
  void for_each_query(int head, Visit visit) const {
    const int64_t first = sequence.lse_index(queries.first) + head, step = sequence.op().q.heads;
    for (int query = 0; query < queries.count; ++query)
      visit(query, query * heads + head, first + query * step);
  }
};

// Those of a key head, unless they are scored differently: a panel has one rule and one dropout.
inline int heads_per_chunk(const Attention& op) {
  const bool are_alike =
      !op.scores.alibi_slopes && !op.scores.biases.are_given() && op.dropout_rate == 0;
  return are_alike ? op.heads_per_key_head : 1;
}

class ChunkPlan {
 public:
  // If the queries suffice, a key head's chunks are a multiple of `shares`.
  ChunkPlan(const Attention& op, int shares);

  int most_queries() const { return queries_; }
  int most_members() const { return queries_ * heads_; }
  int64_t per_key_head() const { return parts_ * (op_.heads_per_key_head / heads_); }
  // Key heads are counted through all sequences. The chunk may be empty.
  Chunk chunk(int64_t key_head, int64_t number) const;
  // The multiply-adds of a forward call, at most.
  double work() const;

 private:
  const Attention& op_;
  int heads_, queries_;
  int64_t parts_;  // of one head's queries
};

// A chunk's ids, transposed. The result does not depend on the order of the ids, and repeated ones
// count once. A block that the mask or the bias hides from a query counts as not chosen.
class Choosers {
 public:
  struct List {
    uint32_t block;           // of the shifted positions
    uint64_t real_keys;       // never none
    const uint32_t* members;  // ascending
    int count;                // never 0
  };

  Choosers(const Attention& op, const ChunkPlan& plan, Executor& executor);

  void find(const Chunk& chunk);
  // By ascending block.
  const std::vector<List>& lists() const { return lists_; }

 private:
  struct Bucket {
    uint32_t end, last_member;
  };

  void list_choices(const Chunk& chunk);

  std::vector<Bucket> buckets_;  // for each block
  std::vector<List> lists_;
  uint32_t *choices_, *ends_;  // each member's blocks, and where they end
  uint32_t* members_;
};

}  // namespace blocksparse::cpu
