// One head of one sequence of the fused op: its lengths, positions, tables, options and addresses.
#pragma once

#include "kernels/common/attention/attention.h"
#include "kernels/common/attention/dropout.h"

namespace blocksparse {

// A row of k, v, their gradients or key_mask.
struct KeyPlace {
  int64_t sample;  // or page
  int row;
};

class Sequence : public Placement {
 public:
  int64_t index, sample, head, key_head;
  bool is_paged;

  // A kernel that never meets pages says so, and is compiled without the code for them.
  BS_INLINE Sequence(const Attention& op, int64_t index, int64_t head, bool may_be_paged = true)
      : Placement(op.placement(index)),
        index(index),
        sample(op.is_packed() ? 0 : index),
        head(head),
        key_head(op.heads_per_key_head == 1 ? head
                                            : uint32_t(head) / uint32_t(op.heads_per_key_head)),
        is_paged(may_be_paged && op.is_paged()),
        op_(&op) {}

  BS_INLINE const Attention& op() const { return *op_; }

  // A later head that has the same key head.
  BS_INLINE Sequence sharer(int64_t step) const {
    Sequence other = *this;
    other.head += step;
    return other;
  }

  BS_INLINE GroupTable table(const GroupTable& of_all_heads) const {
    if (of_all_heads.heads == 1) return of_all_heads;
    return of_all_heads.of_head(op_->sharing.number(index, head));
  }

  // In a tensor that has a row for each query, or for each key. Of a pool, in its first page.
  BS_INLINE Rows query_rows(const Dense& dense) const { return dense.rows(sample, head); }
  BS_INLINE Rows key_rows(const Dense& dense) const {
    return dense.rows(is_paged ? 0 : sample, key_head);
  }

  // For one of `keys`. The later ones of its block are in the rows that follow. Its page may be
  // negative or past the pool, and is then not to be read.
  BS_INLINE KeyPlace key_place(int position) const {
    if (!is_paged) return {sample, keys.row_of(position)};
    return {op_->pages.holding(sample, position), position % op_->pages.size};
  }
  BS_INLINE Elements key_at(const Dense& dense, KeyPlace place) const {
    return dense.rows(place.sample, key_head).at(place.row);
  }

  // In a tensor [batch, q_len, heads], such as the lse, whatever the memory order of q.
  BS_INLINE int64_t lse_index(int row) const {
    return (sample * op_->q_side.rows + row) * op_->q.heads + head;
  }
  // In workspace that keeps a number for each query, with those of a head adjacent.
  BS_INLINE int64_t workspace_index(int row) const {
    return (sample * op_->q.heads + head) * op_->q_side.rows + row;
  }

  // A bit for each of up to 64 positions of one block from `start` on: has it a query, or a key
  // that is in no missing page and that key_mask leaves?
  BS_INLINE uint64_t real_queries(int start, int width) const {
    if (queries.covers(start, width)) return first_bits(width);
    const Extent part = queries.within(start, width);
    return part.count == 0 ? 0 : first_bits(part.count) << (part.first - start);
  }
  BS_INLINE uint64_t real_keys(int start, int width) const {
    if (!op_->key_mask && !is_paged && keys.covers(start, width)) return first_bits(width);
    const Extent part = keys.within(start, width);
    if (part.count == 0) return 0;
    const KeyPlace place = key_place(part.first);
    if (is_paged && (place.sample < 0 || place.sample >= op_->pages.count)) return 0;
    const uint64_t unmasked =
        real_keys_of(op_->key_mask, op_->k_side.rows, place.sample, place.row, width);
    return (unmasked & first_bits(part.count)) << (part.first - start);
  }

  // The position of the first key that comes after the last query. Under a causal rule no query
  // sees those, and they may hold anything, as the unwritten end of a cache does.
  BS_INLINE int first_late_key() const { return queries.end() + q_shift - k_shift; }

  // A query sees no key from its own position plus this on. A layout has its causality built in.
  BS_INLINE int causal_lead() const {
    return op_->selection.is_causal ? q_shift - k_shift + 1 : 2 * kMaxLength;
  }
  // The keys that causality leaves to some query below the position `end`.
  BS_INLINE Extent keys_for_queries_below(int end) const {
    return {keys.first, clamp(end - 1 + causal_lead() - keys.first, 0, keys.count), keys.origin};
  }

  BS_INLINE bool has_segments() const { return op_->q_segments; }
  BS_INLINE int64_t query_segment(int row) const {
    return op_->q_segments[sample * op_->q_side.rows + row];
  }
  BS_INLINE int64_t key_segment(int row) const {
    return op_->k_segments[sample * op_->k_side.rows + row];
  }

  BS_INLINE ScoreRule score_rule() const { return {op_->scale(), op_->scores, head}; }

  BS_INLINE Dropout dropout() const {
    if (op_->dropout_rate == 0) return {};
    return Dropout::of(op_->dropout_rate, op_->seed ? op_->seed[0] : op_->constant_seed,
                       op_->seed_count > 1 ? op_->seed[1] : 0,
                       op_->batch_indices ? op_->batch_indices[index] : index,
                       op_->heads_indices ? op_->heads_indices[head] : head);
  }

 private:
  const Attention* op_;
};

}  // namespace blocksparse
