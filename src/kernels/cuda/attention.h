// The fused op in CUDA. It skips a table entry that is out of range, and a q_offset that does not
// fit gives NaN.
#pragma once

#include "kernels/common/attention.h"
#include "kernels/cuda/run.h"

namespace blocksparse::cuda {

void run(const Attention& op, const Stream& stream);
void run(const AttentionGrad& op, const Stream& stream);

// The two passes of the gradient. The first leaves each query's statistics for the second, as
// [batch, heads, query_blocks() * block_size] from the start of the first query's block.
void run_query_pass(const AttentionGrad& op, QueryStatistics* statistics, const Stream& stream);
void run_key_pass(const AttentionGrad& op, const QueryStatistics* statistics, const Stream& stream);

BS_INLINE int64_t statistics_index(const Attention& op, int64_t sample, int64_t head, int offset,
                                   int position) {
  const int size = op.block_size();
  return (sample * op.q.heads + head) * op.query_blocks() * size + position - (offset & -size);
}

}  // namespace blocksparse::cuda
