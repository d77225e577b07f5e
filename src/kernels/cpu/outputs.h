// What a call of the fused op, or of its gradient, finds in its outputs.
#pragma once

namespace blocksparse::cpu {

enum class Outputs {
  kFresh,
  // `out` and `lse`, or `dq`, `dk` and `dv`, hold the results of earlier passes over other scores,
  // which the call joins with its own. Any further output is fresh.
  kOfEarlierPasses
};

}  // namespace blocksparse::cpu
