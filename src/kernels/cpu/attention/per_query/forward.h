// The fused op under a selection for each query. It goes key block by key block, and gathers the
// queries that chose each, so that it computes no other score.
#pragma once

#include "kernels/common/attention/attention.h"
#include "kernels/cpu/attention/decode/forward.h"
#include "kernels/cpu/attention/longest.h"
#include "kernels/cpu/attention/per_query/chunks.h"
#include "kernels/cpu/runtime/executor.h"
#include "kernels/cpu/runtime/instruction_set.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {

// Whether `run_per_query` serves the call. A call that is decoded takes the tiled backward
// kernel, which alone can recompute its lse. It ignores `tolerance`: to screen
// all the blocks that a tile's queries chose took longer than it saved.
inline bool gathers_queries(const Attention& op) {
  if (!op.selection.is_given || !op.selection.is_per_query) return false;
  const int queries = most_rows(op, &Placement::queries);
  return queries > kMostDecodedQueries || (queries >= kLeastGatheredQueries &&
                                           queries * heads_per_chunk(op) >= kLeastGatheredMembers);
}
inline bool gathers_queries(const AttentionGrad& grad) {
  return gathers_queries(grad.forward) && !grad.d_relative_bias && !grad.d_alibi_slopes;
}

// They need no tables.
void run_per_query(const Attention& op, const InstructionSet& set, Executor& executor);
void run_per_query(const AttentionGrad& grad, const InstructionSet& set, Executor& executor);

}  // namespace blocksparse::cpu
