// Parameters of the fused op, and what its options mean, the same on every device.
#pragma once

#include "kernels/common/dense.h"
#include "kernels/common/dropout.h"
#include "kernels/common/group_table.h"
#include "kernels/common/mask.h"
#include "kernels/common/scores.h"

namespace blocksparse {

// Adjacent queries in one block of the layout.
struct QueryRun {
  int position;  // of the first, in the layout
  int row;       // of the first, in q
  int count;     // may be 0
};

struct Attention {
  int64_t batch;
  Dense q, k, v, out;
  float* lse;  // [batch, q_len, heads], a natural logarithm

  Axis queries, keys;                    // of the layout, which may be longer than the tensors
  GroupTable rows;                       // one member each, in order
  GroupTable row_groups, column_groups;  // the longest first
  MaskBits masks;

  // Null or 0 where an option is off.
  float default_scale, softcap, dropout_rate;
  const float *given_scale, *alibi_slopes;
  const uint8_t* key_mask;                 // [batch, k_len]
  const int64_t *q_segments, *k_segments;  // [batch, q_len] and [batch, k_len]
  const int64_t *q_offsets, *seed;
  int64_t q_offset_count, seed_count;

  BS_INLINE int block_size() const { return queries.block_size; }
  BS_INLINE int64_t heads_per_key_head() const { return q.heads / k.heads; }
  BS_INLINE float scale() const { return given_scale ? *given_scale : default_scale; }

  BS_INLINE ScoreRule score_rule(int64_t head) const {
    return {scale(), softcap, alibi_slopes ? alibi_slopes[head] : 0};
  }

  BS_INLINE Dropout dropout(int64_t sample, int64_t head) const {
    if (dropout_rate == 0) return {};
    return Dropout::of(dropout_rate, seed[0], seed_count > 1 ? seed[1] : 0, sample, head);
  }

  BS_INLINE int64_t q_offset(int64_t sample) const {
    return q_offsets ? q_offsets[q_offset_count > 1 ? sample : 0] : 0;
  }
  BS_INLINE bool fits(int64_t offset) const {
    return 0 <= offset && offset <= queries.length - q.axis.length;
  }

  // The most blocks of the layout that a sample's queries can lie in.
  BS_INLINE int query_blocks() const {
    return q.axis.length == 0
               ? 0
               : ceil_div(q.axis.length + (q_offsets ? block_size() - 1 : 0), block_size());
  }

  // The queries in a block of the layout, for an offset that fits.
  BS_INLINE QueryRun queries_in(uint32_t block, int offset) const {
    if (block >= static_cast<uint32_t>(queries.blocks)) return {};
    const int start = block * block_size(), end = offset + q.axis.length;
    const int first = clamp(start, offset, end);
    return {first, first - offset, clamp(start + block_size(), offset, end) - first};
  }

  // Of up to 64 keys from `key` on, those that exist and that key_mask leaves.
  BS_INLINE uint64_t real_keys(int64_t sample, int key, int width) const {
    return real_keys_of(key_mask, k.axis.length, sample, key, width);
  }

  BS_INLINE int64_t query_segment(int64_t sample, int row) const {
    return q_segments[sample * q.axis.length + row];
  }
  BS_INLINE int64_t key_segment(int64_t sample, int key) const {
    return k_segments[sample * k.axis.length + key];
  }
};

struct AttentionGrad {
  Attention forward;  // whose `out` and `lse` are now inputs
  Dense d_out, dq, dk, dv;
  const float* d_lse;
  float* d_scale;  // [batch, q_len, heads]: each query's term of the scale's gradient
};

}  // namespace blocksparse
