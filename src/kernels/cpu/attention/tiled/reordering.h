// Readies a reordered call of the fused op for the tiled kernels.
#pragma once

#include <vector>

#include "kernels/common/attention/attention.h"

namespace blocksparse::cpu {

// While it lives, each sequence of `op` extends over all slots, however many rows its tensors
// have. A position is then a slot, and slots.h finds its row.
class Reordering {
 public:
  // Throws unless both orders hold each token once.
  explicit Reordering(Attention& op);
  Reordering(const Reordering&) = delete;

 private:
  std::vector<int64_t> query_slots_, key_slots_;  // Side::lengths
};

}  // namespace blocksparse::cpu
