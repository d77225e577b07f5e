// Readies a reordered call of the fused op for the tiled kernels.
#pragma once

#include "kernels/common/attention/attention.h"
#include "kernels/cpu/runtime/executor.h"

namespace blocksparse::cpu {

// Makes each sequence of `op` extend over all slots, however many rows its tensors have. A position
// is then a slot, and slots.h finds its row. Throws unless both orders hold each token once.
void extend_over_slots(Attention& op, Executor& executor);

}  // namespace blocksparse::cpu
