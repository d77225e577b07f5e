// What a call of the fused op, or of its gradient, finds from earlier calls.
#pragma once

#include "kernels/common/attention/scores.h"

namespace blocksparse::cpu {

enum class Outputs {
  kFresh,
  // They hold the results of earlier passes over other scores, which the call joins with its own.
  kOfEarlierPasses
};

// What can spare a gradient the reading of `out`, which serves only the queries' statistics.
struct StatisticsSource {
  // The first pass keeps them for the others, by Sequence::workspace_index. Null without passes.
  QueryStatistics* kept = nullptr;
  bool are_known = false;
  bool has_own_out = false;  // as in Call
};

}  // namespace blocksparse::cpu
