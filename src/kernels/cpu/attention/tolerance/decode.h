// Decoding under `tolerance`. It scores all keys exactly, and then reads the values of only those
// that weigh at least the share `tolerance` of the query's average key. The others cannot hold more
// than that share of its weight together.
#pragma once

#include "kernels/common/attention/attention.h"
#include "kernels/cpu/attention/decode/forward.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {

// Whether `decode_kept` serves a sequence. That goes by the sequence alone, so that its batch mates
// have no say in what it leaves out.
inline bool decodes_kept(const Attention& op, const Placement& sequence) {
  return op.tolerance() > 0 && !op.is_reordered() && !op.selection.is_per_query &&
         sequence.queries.count > 0 && sequence.queries.count <= kMostDecodedQueries &&
         sequence.keys.count >= kLeastDecodedKeys;
}

// Writes the results of those sequences, if there are any. `op` has been checked.
void decode_kept(const Attention& op, const InstructionSet& set, Executor& executor);

}  // namespace blocksparse::cpu
