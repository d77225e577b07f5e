// Narrows a call's tables to the blocks of which its mask and its bias leave something visible.
#pragma once

#include "kernels/common/attention/attention.h"
#include "kernels/cpu/runtime/executor.h"

namespace blocksparse::cpu {

// Reads the mask and the bias in the blocks that the tables have, and nowhere else. The new tables
// are for each sequence and head that may differ. A block that the mask hides in part gets its bits
// in `op.masks`.
void narrow_tables(Attention& op, bool wants_groups, Executor& executor);

}  // namespace blocksparse::cpu
