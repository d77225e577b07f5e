// One thread's 8 columns of the means that `top_blocks` compares.
#pragma once

#include "kernels/common/attention/sequence.h"
#include "kernels/cuda/primitives/piece.h"

namespace blocksparse::cuda::top_blocks {

BS_DEVICE void add(Eight& sum, const Dense& dense, Elements row, int column) {
  const Eight x = load({row + column, static_cast<int>(dense.size - column)});
  BS_UNROLL
  for (int n = 0; n < 8; ++n) sum.at[n] += x.at[n];
}

BS_DEVICE Eight mean_of(Eight sum, float count) {
  if (count > 1) {
    for (float& x : sum.at) x /= count;
  }
  return sum;
}

// Of the keys of a block that have a bit. No other is read.
BS_DEVICE Eight mean_of_keys(const Sequence& sequence, int block, uint64_t keys, int column) {
  const Attention& op = sequence.op();
  const int size = op.block_size();
  Eight sum{};
  int count = 0;
  for (int n = 0; n < size; ++n) {
    if (!(keys >> n & 1)) continue;
    add(sum, op.k, sequence.key_rows(op.k).at(sequence.keys.row_of(block * size + n)), column);
    ++count;
  }
  return mean_of(sum, count);
}

// Over all heads that share the ids.
BS_DEVICE Eight mean_of_queries(const Sequence& sequence, Extent queries, int column) {
  const Attention& op = sequence.op();
  Eight sum{};
  for (int position = queries.first; position < queries.end(); ++position) {
    for (int64_t step = 0; step < op.selection.sharers; ++step)
      add(sum, op.q, sequence.sharer(step).query_rows(op.q).at(queries.row_of(position)), column);
  }
  return mean_of(sum, static_cast<float>(queries.count) * op.selection.sharers);
}

}  // namespace blocksparse::cuda::top_blocks
