// What a call of the fused op, or of its gradient, finds from the earlier passes of its layout.
#pragma once

#include "kernels/common/scores.h"

namespace blocksparse::cpu {

enum class Outputs {
  kFresh,
  // They hold the results of earlier passes over other scores, which the call joins with its own.
  kOfEarlierPasses
};

// The first pass of a gradient keeps each query's statistics, so that no other reads `out` again.
struct KeptStatistics {
  QueryStatistics* of_queries = nullptr;  // by Sequence::workspace_index; null if none are kept
  bool are_known = false;
};

}  // namespace blocksparse::cpu
