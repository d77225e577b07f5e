// The fused op under a selection for each query. It goes key block by key block, and gathers the
// queries that chose each, so that it computes no other score.
#pragma once

#include "kernels/common/attention/attention.h"
#include "kernels/cpu/attention/decode/forward.h"
#include "kernels/cpu/attention/longest.h"
#include "kernels/cpu/runtime/executor.h"
#include "kernels/cpu/runtime/instruction_set.h"

namespace blocksparse::cpu {

// Whether `run_per_query` serves the call. It does not take calls that are short enough for
// decoding, since only the tiled backward kernel can recompute their lse. It ignores
// `tolerance`: to screen all the blocks that a tile's queries chose took longer than it saved.
inline bool gathers_queries(const Attention& op) {
  return op.selection.is_given && op.selection.is_per_query &&
         most_rows(op, &Placement::queries) > kMostDecodedQueries;
}
inline bool gathers_queries(const AttentionGrad& grad) {
  return gathers_queries(grad.forward) && !grad.d_relative_bias && !grad.d_alibi_slopes;
}

// They need no tables.
void run_per_query(const Attention& op, const InstructionSet& set, Executor& executor);
void run_per_query(const AttentionGrad& grad, const InstructionSet& set, Executor& executor);

}  // namespace blocksparse::cpu
