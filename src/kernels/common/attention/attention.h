// Parameters of the fused op, the same on every device. Kernels read them through a Sequence.
#pragma once

#include "kernels/common/attention/placement.h"
#include "kernels/common/attention/scores.h"
#include "kernels/common/core/dense.h"
#include "kernels/common/sparsity/group_table.h"
#include "kernels/common/sparsity/mask.h"
#include "kernels/common/sparsity/order.h"
#include "kernels/common/sparsity/selection.h"

namespace blocksparse {

struct Attention {
  int64_t batch, heads_per_key_head;
  int64_t sequences;   // the samples of the batch, unless they are packed into one
  Dense q, k, v, out;  // with pages, the "samples" of k and v are those
  float* lse;          // [batch, q_len, heads], a natural logarithm

  Axis queries, keys;                    // of the layout, which may be longer than the tensors
  GroupTable rows;                       // one member each, in order
  GroupTable row_groups, column_groups;  // the longest first
  MaskBits masks;
  Selection selection;  // if given, the device has to make those tables and masks
  TableSharing sharing;
  bool has_own_tables;  // the device has made them, so they need no check
  // What a GPU's launch code must know of tables that it has narrowed. All 0 for others.
  struct {
    const int* sequence_of_group;  // of a pack, in which each sequence then has its own groups
    int64_t old_entries;
  } narrowed;
  Side q_side, k_side;
  Pages pages;
  Order q_order, k_order;   // both or neither; never with offsets, bounds or pages
  bool rows_are_positions;  // there are no offsets, bounds or pages

  // Null or 0 where an option is off.
  float default_scale, dropout_rate;  // that scale counts unless one is given in memory
  const float* given_scale;
  float constant_tolerance;  // likewise
  const float* given_tolerance;
  ScoreOptions scores;
  const uint8_t* key_mask;                 // [batch, k_len], or [pages, page_size]
  const int64_t *q_segments, *k_segments;  // [batch, q_len] and [batch, k_len]
  DenseBias mask;                          // of bools; a device narrows the tables by it
  const int64_t* seed;
  const int64_t *batch_indices, *heads_indices;  // in a larger call, of which this is a piece
  int64_t seed_count, constant_seed;             // which counts if `seed` is null

  BS_INLINE int block_size() const { return queries.block_size; }
  BS_INLINE float scale() const { return given_scale ? *given_scale : default_scale; }
  // The share of its weight that a query may leave out. A device is free to leave out less.
  BS_INLINE float tolerance() const {
    return given_tolerance ? *given_tolerance : constant_tolerance;
  }

  BS_INLINE bool is_packed() const { return q_side.bounds; }
  BS_INLINE bool is_paged() const { return pages.size != 0; }
  BS_INLINE bool is_reordered() const { return q_order.is_given(); }
  BS_INLINE bool has_k_offset() const { return k_side.offsets.is_given; }
  BS_INLINE bool places_alike() const {  // all its sequences
    return !is_packed() && !is_paged() && !q_side.offsets.varies && !k_side.offsets.varies;
  }
  // Whether a row may belong to no sequence. Its results are 0, and its lse is -inf.
  BS_INLINE bool may_have_padding() const { return is_packed() || has_k_offset(); }

  // Whether a device is to narrow the tables. An order's blocks are no rectangles of the bias.
  BS_INLINE bool may_hide_blocks() const {
    return sequences > 0 && !is_reordered() && (mask.is_given() || scores.biases.dense.is_given());
  }
  // How the narrowed tables are shared.
  BS_INLINE TableSharing narrowed_sharing() const {
    const DenseBias& bias = scores.biases.dense;
    const int64_t heads = mask.head_stride || bias.head_stride ? q.heads : sharing.heads;
    return {
        heads, q.heads / heads,
        sharing.varies_by_sequence || !places_alike() || mask.sample_stride || bias.sample_stride};
  }

  BS_INLINE Placement placement(int64_t sequence) const {
    if (rows_are_positions) return {{0, q_side.rows, 0}, {0, k_side.rows, 0}, true};
    const Side::Claim of_q = q_side.claim(sequence), of_k = k_side.claim(sequence);
    const bool fits = q_side.has_rows(of_q, sequence) && k_side.has_rows(of_k, sequence) &&
                      q_side.has_positions(of_q, has_k_offset()) &&
                      k_side.has_positions(of_k, true);
    if (fits) {
      const Placement found{Side::extent(of_q), Side::extent(of_k), true};
      return selection.is_given ? found.shifted() : found;
    }
    const bool fills_rows = !may_have_padding();
    return {{0, fills_rows ? q_side.rows : 0, 0},
            {0, fills_rows && !is_paged() ? k_side.rows : 0, 0},
            false};
  }

  // The most blocks of the layout that a sequence's queries can lie in.
  BS_INLINE int query_blocks() const {
    const int shifted = q_side.rows + (q_side.offsets.is_given ? block_size() - 1 : 0);
    return q_side.rows == 0 ? 0 : clamp(ceil_div(shifted, block_size()), 0, queries.blocks);
  }
};

struct AttentionGrad {
  Attention forward;  // whose `out` and `lse` are now inputs
  Dense d_out, dq, dk, dv;
  const float* d_lse;
  float* d_scale;  // [batch, q_len, heads]: each query's term of the scale's gradient
  // Each sample's and head's terms. Null unless they are wanted.
  float* d_relative_bias;  // [batch, heads, 2 * reach + 1]; null without relative_bias
  float* d_alibi_slopes;   // [batch, heads]; to be filled with 0 if there are no slopes
};

// The gradient of the dense bias is an op of its own, so that it costs nothing unless it is wanted.
struct BiasGrad {
  Attention forward;
  Dense d_out;
  const float* d_lse;
  DenseBias d_bias;  // contiguous float32
};

}  // namespace blocksparse
